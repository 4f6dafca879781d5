#pragma once

#include <array>
#include <map>
#include <optional>

#include "core/host_memory.h"
#include "cuda/experts.h"

namespace ntx::cuda {

class CudaExecutor final : public Executor {
 public:
  static size_t scratch_bytes(const Card& card, const Demands& demands);
  CudaExecutor(Device& device, const Card& card, const Demands& demands);

  Queue& queue() override { return stream_; }
  void set_patience(std::chrono::milliseconds patience) override {
    patience_.nanoseconds = std::chrono::nanoseconds(patience).count();
  }
  void set_pass_scratch(std::span<uint8_t> memory) override;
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
  void draw(std::span<const DrawJob> jobs, int vocab_size) override;
  void route(const float* values, int width, int experts, std::span<const Router> routers) override;
  void expand(const ExpertWork& work, std::span<const ExpertJob> jobs) override {
    experts_->expand(work, jobs);
  }
  void contract(const ExpertWork& work, std::span<const ExpertJob> jobs) override {
    experts_->contract(work, jobs);
  }
  DeviceRouting* routing() override { return &*experts_; }
  void combine(const Combination& combination) override;
  void post(std::span<const Transfer> transfers, Flag flag) override;
  void collect(Flag flag, std::span<const Transfer> transfers) override;
  void move_slots(const KvShape& shape, int layers, std::span<const SlotMove> moves) override;
  void exchange(const Exchange& exchange) override;
  bool shortlist(std::span<Shortlist> lists) override;

 private:
  // All that a pass's launches depend on.
  using Shape = std::vector<size_t>;
  struct Offsets;
  struct Recording : Graph {
    using Graph::Graph;
    uint64_t last_use = 0;
  };

  void upload(const Pass& pass);
  void repeat(const Pass& pass, const std::function<void()>& operations);
  void replay(const Shape& shape, const std::function<void()>& operations);

  const Card card_;
  const Demands demands_;
  DeviceMemory scratch_;
  PinnedMemory description_, lost_patience_;
  Stream stream_;
  Patience patience_;
  Event finished_, finished_uploading_;
  bool is_replaying_ = false;
  std::vector<Track> replayed_tracks_;
  uint8_t *device_description_, *image_;
  GemmInput gemm_input_;
  size_t fragment_bytes_ = 0;
  SplitScratch split_;
  float* index_scores_;
  std::optional<CudaExperts> experts_;

  PassView pass_{};
  RecurrenceView recurrence_{};
  std::vector<AttentionPlan> attention_plans_;  // for each group
  const int* logit_rows_ = nullptr;
  int logit_count_ = 0, vocabulary_ = 0;

  InputView input_{};
  ByHead by_head_;
  int total_outputs_ = 0;
  bool image_ready_ = false;
  std::optional<bool> gemm_input_in_bytes_;  // once it is ready

  std::array<Shape, 8> last_shapes_;  // of those without a graph
  std::map<Shape, Recording> graphs_;
  uint64_t new_shapes_ = 0, replays_ = 0;
};

}  // namespace ntx::cuda
