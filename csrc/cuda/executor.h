#pragma once

#include <array>
#include <map>

#include "core/host_memory.h"
#include "cuda/kernels.h"

namespace ntx::cuda {

class CudaExecutor final : public Executor {
 public:
  static size_t scratch_bytes(const Card& card, const Dimensions& dims);
  CudaExecutor(Device& device, const Card& card, const Dimensions& dims);

  Queue& queue() override { return stream_; }
  void run(const Pass& pass, bool repeatable, const std::function<void()>& operations) override;
  void embed(WeightType type, float* out) override;
  void set_input(const Input& input) override;
  void multiply(std::span<const Product> products) override;
  void send_input(const Mailbox& mailbox) override;
  void receive_outputs(const Mailbox& mailbox, std::span<const Product> products) override;
  void attend(const Attention& attention) override;
  void stage_kv(const KvStore& store, int layer, uint16_t* staging) override;
  void save_kv(const KvStore& store, int layer, uint16_t* staging) override;
  void find_best(const float* logits, int* best) override;
  void route(const float* values, std::span<const Router> routers) override;
  void expand(const ExpertWork& work, std::span<const ExpertJob> jobs) override;
  void contract(const ExpertWork& work, std::span<const ExpertJob> jobs) override;
  void combine(const Choice* choices, const float* outputs, float* values) override;
  void post(std::span<const Transfer> transfers, Flag flag) override;
  void collect(Flag flag, std::span<const Transfer> transfers) override;
  void move_slots(const KvStore& store, std::span<const SlotMove> moves) override;
  bool shortlist(std::span<Shortlist> lists) override;

 private:
  // All that a pass's launches depend on.
  using Shape = std::array<size_t, 5>;
  struct Offsets;

  void upload(const Pass& pass);
  void multiply_jobs(const InputView& input, const ExpertWork& work, std::span<const ExpertJob> jobs,
                     std::initializer_list<ExpertPart> parts, int outputs);
  void replay(const Shape& shape, const std::function<void()>& operations);

  const Card card_;
  const Dimensions dims_;
  DeviceMemory scratch_;
  PinnedMemory description_;
  Stream stream_;
  Event finished_;
  uint8_t *device_description_, *image_;
  HalfInput halves_;
  SplitScratch split_;

  PassView pass_{};
  AttentionPlan attention_plan_{};
  const int* logit_rows_ = nullptr;
  int logit_count_ = 0;

  InputView input_{};
  int total_outputs_ = 0;
  bool image_ready_ = false, halves_ready_ = false;

  Shape last_shape_{};
  std::map<Shape, Graph> graphs_;
};

}  // namespace ntx::cuda
