#pragma once

#include "cpu/device.h"
#include "cpu/multiplier.h"

namespace ntx::cpu {

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const Demands& demands, ThreadPool& pool, const Kernels& kernels);

  Queue& queue() override { return queue_; }
  void run(const Pass& pass, bool repeatable, const std::function<void()>& operations,
           const std::function<void()>& meanwhile) override;
  void embed(RowRange rows, WeightType type, int width, float scale, float* out) override;
  void compute_rows(std::span<const RowWork> chain) override;
  void select_blocks(const Indexing& indexing) override;
  void pool_blocks(const Pooling& pooling) override;
  void choose_entries(const Choosing& choosing) override;
  void convolve(const Convolution& convolution) override;
  void apply_delta_rule(const DeltaRule& rule) override;
  void keep(const Keeping& keeping) override;
  void set_input(const Input& input) override;
  void multiply(std::span<const Product> products) override;
  void send_input(const Mailbox& mailbox) override;
  void receive_outputs(const Mailbox& mailbox, std::span<const Product> products) override;
  void attend(const Attention& attention) override;
  void join_attention(const Attention& attention, const Mailbox& mailbox) override;
  void find_best(const float* logits, int* best) override;
  void route(const float* values, int width, int experts, std::span<const Router> routers) override;
  void expand(const ExpertWork& work, std::span<const ExpertJob> jobs) override;
  void contract(const ExpertWork& work, std::span<const ExpertJob> jobs) override;
  void combine(const Combination& combination) override;
  void post(std::span<const Transfer> transfers, Flag flag) override;
  void collect(Flag flag, std::span<const Transfer> transfers) override;
  void move_slots(const KvShape& shape, int layers, std::span<const SlotMove> moves) override;
  void exchange(const Exchange& exchange) override;

 private:
  void multiply_by_head(const Product& product);

  const Demands demands_;
  ThreadPool& pool_;
  const Kernels& kernels_;
  ImmediateQueue queue_;
  Multiplier multiplier_;
  std::vector<float> head_inputs_;
  const Pass* pass_ = nullptr;  // the caller's, during run()
  Input input_;
  int input_rows_ = 0;
  const int* chosen_rows_ = nullptr;
};

}  // namespace ntx::cpu
