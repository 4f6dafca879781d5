// The host's side of the CUDA kernels.
#pragma once

#include "cuda/resources.h"

namespace ntx::cuda {

// No kernel asks for more than an RTX 3090 gives a block, whatever the card.
constexpr size_t kSharedLimit = 99 * kKiB;
constexpr int kMaxProducts = 6;  // in one launch
constexpr int kCounters = 4096;

struct Card {
  int multiprocessors = 0;
  size_t shared_bytes = 0;  // of each
  bool overlaps_kernels = false;
  bool prefers_bytes = false;  // to halves, in long passes over quantised weights
};

// A pass's description, in VRAM.
struct PassView {
  int row_count;
  const PageAddress* pages;
  const uint32_t* masks;
  const Rotation* rotations;
  int row_rotations;
  const uint8_t* const* embeddings;
  const float* tokens;
};

// An Input, with its rows chosen.
struct InputView {
  const float *values, *norm, *up;
  const int* chosen;  // null: the first `rows`
  int rows, width;
  float norm_epsilon;
  bool clamped, silu = false, squared_relu = false;
};

// Where blocks that share one result leave their parts. The last to arrive adds them up in a fixed order,
// which keeps results the same from run to run.
struct SplitScratch {
  float* parts;
  unsigned* counters;  // kCounters; zero between kernels
};

// One row of input times quantised weights, on int8 activations.
size_t gemv_image_bytes(int width);
bool gemv_fits(int width);
// Without an `image` the kernel quantises the input itself, while its first weights arrive. For a wide gated
// input, that costs every block more than this launch does.
bool gemv_wants_image(const InputView& input);
void launch_gate_for_gemv(Stream& stream, const InputView& input, uint8_t* image);
void launch_gemv(Stream& stream, const Card& card, const InputView& input, const uint8_t* image,
                 std::span<const Product> products);

// Several matrices of one shape, each times a row of its own.
struct RowProduct {
  const uint8_t* weights;
  const float* bias;
  float* out;
  int input_row;
  WeightType type;
  float scale;
};
void launch_gemv_batch(Stream& stream, const Card& card, const InputView& input, int weight_rows,
                       std::span<const RowProduct> products);

// Any number of rows times any weights, on tensor cores.
struct GemmInput {
  uint8_t* fragments;
  float* scales;       // of each row
  bool bytes = false;  // int8, for quantised weights only; or else halves

  GemmInput in_bytes(bool wanted) const { return {fragments, scales, wanted}; }
};
size_t gemm_fragment_bytes(int rows, int width);
size_t gemm_parts_bytes(int multiprocessors);
void launch_gemm_input(Stream& stream, const InputView& input, const GemmInput& out);
// If `exact`, an output's bits do not depend on the other rows of input.
void launch_gemm(Stream& stream, const Card& card, const InputView& input, const GemmInput& prepared,
                 int total_outputs, std::span<const Product> products, const SplitScratch& scratch,
                 bool exact);
// The same for up to kNarrowRows. Its sums are cut after so many steps, and so are those of exact passes.
constexpr int kNarrowRows = 8;
void launch_narrow_gemm(Stream& stream, const Card& card, const InputView& input, const GemmInput& prepared,
                        int total_outputs, std::span<const Product> products);
int narrow_split_steps(const Card& card, int outputs, int width);

// For one group of layers.
struct AttentionPlan {
  bool split;        // few queries: keys are shared out over warps and blocks
  bool independent;  // no row sees another, so the kernel can store keys and values itself
  int tile_count, staged_count;
  // In VRAM.
  const RowView* rows;
  const RowRange* tiles;
  const uint8_t* const* staged;
};
constexpr int kMaxHeadsPerKv = 16;
// Fills in all but the addresses, and returns the tiles.
std::vector<RowRange> plan_attention(const KvShape& shape, const Pass& pass, int multiprocessors, bool exact,
                                     AttentionPlan& plan);
size_t attention_parts_bytes(int multiprocessors);
size_t chain_parts_bytes(int multiprocessors);
void launch_attention(Stream& stream, int multiprocessors, const PassView& pass, const AttentionPlan& plan,
                      const Attention& attention, const SplitScratch& scratch);
void launch_join_attention(Stream& stream, int rows, const Attention& attention, const float* other);

constexpr int kIndexHeadSize = 128, kMaxIndexHeads = 4;
size_t index_score_bytes(const Demands& demands);
void launch_select_blocks(Stream& stream, int multiprocessors, const PassView& pass, const RowView* rows,
                          const Indexing& indexing, float* scores);

constexpr int kDeltaHeadSize = 128;
void launch_convolve(Stream& stream, const RecurrenceView& pass, const Convolution& convolution);
void launch_delta_rule(Stream& stream, const RecurrenceView& pass, const DeltaRule& rule);
void launch_keep(Stream& stream, const RecurrenceView& pass, std::span<const Track> tracks);
void launch_rowwise(Stream& stream, int rows, std::span<const RowWork> chain, bool exact);

void launch_stage_kv(Stream& stream, const AttentionPlan& plan, const Attention& attention);
void launch_move_slots(Stream& stream, const KvShape& shape, int layers, std::span<const SlotMove> moves);
void launch_exchange(Stream& stream, const Exchange& exchange);

void launch_embed(Stream& stream, const PassView& pass, WeightType type, int width, float scale, float* out);
void launch_find_best(Stream& stream, int multiprocessors, const float* logits, int rows, int stride,
                      int count, int* best, const SplitScratch& scratch);
void launch_shortlists(Stream& stream, std::span<Shortlist> lists, int vocab_size);
void launch_delay(Stream& stream, std::chrono::microseconds duration);

// How long a kernel waits for the CPU. After that it sets the word, which is in pinned memory, and goes on.
struct Patience {
  uint64_t nanoseconds = 0;
  uint32_t* lost = nullptr;
};
void launch_send(Stream& stream, const InputView& input, const Mailbox& mailbox);
void launch_receive(Stream& stream, int rows, const Mailbox& mailbox, std::span<const Product> products);
void launch_await(Stream& stream, Flag flag, const Patience& patience);
void launch_post(Stream& stream, std::span<const Transfer> transfers, Flag flag);
// Not by the copy engine, where it would queue behind weights.
void launch_fetch(Stream& stream, std::span<const Transfer> transfers);

void launch_route(Stream& stream, int rows, const float* values, int width, int experts, int out_stride,
                  std::span<const Router> routers);
void launch_combine(Stream& stream, int rows, const Combination& combination);

// Loads kernels now, so that their memory is counted before planning, and raises their shared memory.
void load_gemv_kernels();
void load_gemm_kernels();
void load_gemm_input_kernels();
void load_narrow_gemm_kernels();
void load_attention_kernels();
void load_sliced_attention_kernels();
void load_chain_kernels();
void load_by_head_kernels();
void load_kv_move_kernels();
void load_sampling_kernels();
void load_small_kernels();
void load_mixture_kernels();
void load_indexer_kernels();
void load_pooling_kernels();
void load_recurrence_kernels();
void load_rowwise_kernels();
// Whether the kernels, as compiled for this card, wait for their inputs themselves.
bool kernels_can_overlap();
// The part of a multiprocessor's shared memory that kernels may use.
int shared_memory_percent();

template <class Arguments>
void load_kernel(void (*kernel)(Arguments)) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(kSharedLimit)),
        "load its kernels for this card");
  // One split of L1 and shared memory for all, so that kernels can share a multiprocessor.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, shared_memory_percent()),
        "configure a kernel");
}

}  // namespace ntx::cuda
