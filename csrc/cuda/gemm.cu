// Many rows of activations times weights of any format, on tensor cores.
//
// A sum may be cut into splits, which are added in their order. That gives the same bits whether each has a
// block of its own, or one block takes them in turn.
#include "cuda/format_sets.h"
#include "cuda/gemm_bytes.cuh"

namespace ntx::cuda {
namespace {

using namespace gemm;

struct GemmArguments {
  ProductList list;
  GemmInput input;
  SplitScratch scratch;
  int tokens, width;
  int split_steps;  // even, so that no split starts inside a block
  int warp_stage_bytes, table_offset;
};

__device__ __forceinline__ void add(float4 four, float (&sum)[4]) {
  sum[0] += four.x, sum[1] += four.y, sum[2] += four.z, sum[3] += four.w;
}

// Leaves zeros.
__device__ __forceinline__ float4 take(float (&sum)[4]) {
  const float4 four{sum[0], sum[1], sum[2], sum[3]};
  sum[0] = sum[1] = sum[2] = sum[3] = 0;
  return four;
}

// Returns false in the blocks that leave the result to another.
template <int Octets>
__device__ __forceinline__ bool join_splits(const SplitScratch& scratch, Sums<Octets>& sums) {
  const int tile = blockIdx.y * gridDim.x + blockIdx.x, splits = gridDim.z;
  const auto part = [&](int split, int i) {
    return reinterpret_cast<float4*>(scratch.parts) + ((tile * splits + split) * 2 * Octets + i) * kThreads +
           threadIdx.x;
  };
  NTX_UNROLL for (int i = 0; i < 2 * Octets; ++i) * part(blockIdx.z, i) = take(sums[i / 2][i % 2]);
  if (!arrive_last(scratch.counters + tile, splits)) return false;
  for (int split = 0; split < splits; ++split) {
    NTX_UNROLL for (int i = 0; i < 2 * Octets; ++i) add(__ldcg(part(split, i)), sums[i / 2][i % 2]);
  }
  return true;
}

// The grid is (token tiles, row tiles, splits). Shared memory: two steps of fragments, the warps' stages,
// then a codebook.
template <class Arithmetic, FormatSet Set, int Octets, bool InTurn = false>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(Octets))
    gemm_kernel(const GemmArguments arguments) {
  let_next_kernel_start();
  constexpr int kOctetBytes = Arithmetic::kOctetBytes, kStepBytes = Octets * kOctetBytes;
  const int steps = ceil_div(arguments.width, kDepth);
  const int first_step = blockIdx.z * arguments.split_steps;
  const int end_step = InTurn ? steps : lesser(steps, first_step + arguments.split_steps);

  const auto first_row = [](int block) {
    return block * kBlockRows + warp_index() * kWarpRows + lane_index() / 4;
  };
  WeightRows<4> rows{
      nullptr, {}, arguments.width, 2 * kStepBytes + warp_index() * arguments.warp_stage_bytes};
  WeightType type;
  {
    const ProductList::Share share = arguments.list.find(blockIdx.y);
    const BlockShape shape = block_shape<Set>(type = share.product.type);
    const int row_bytes = arguments.width / shape.weights * shape.bytes, skipped = share.block * kBlockRows;
    rows.tile = share.product.weights + size_t(skipped) * row_bytes;
    NTX_UNROLL for (int i = 0; i < 4; ++i) {
      rows.offsets[i] = lesser(first_row(0) + 8 * i, share.product.rows - 1 - skipped) * row_bytes;
    }
  }
  with_format<Set>(type, [&]<class F>(F) {
    rows.fetch<F>(first_step, lane_index());
    start_table_copy<F>(arguments.table_offset);
  });

  const auto fetch_fragments = [&](int plain_step) {
    const unsigned step = opaque(plain_step);
    if (!copies_fragments<Arithmetic>(threadIdx.x)) return;
    const uint8_t* from = arguments.input.fragments +
                          size_t(fragment_index(blockIdx.x * Octets, step, steps)) * kOctetBytes +
                          16 * threadIdx.x;
    NTX_UNROLL for (int octet = 0; octet < Octets; ++octet) {
      copy_async(shared_memory() + step % 2 * kStepBytes + octet * kOctetBytes + 16 * threadIdx.x,
                 from + octet * kOctetBytes);
    }
  };
  await_inputs();
  fetch_fragments(first_step);
  commit_copies();

  constexpr bool kIsLargest = Octets == kMaxOctets || std::is_same_v<Arithmetic, Bytes>;
  Sums<Octets> sums = {};
  if constexpr (InTurn) {
    float4 earlier[2 * Octets];
    for (int first = 0;; first += arguments.split_steps) {
      const int stop = lesser(steps, first + arguments.split_steps);
      multiply_steps<Arithmetic, Set, Octets, kIsLargest>(type, rows, first, stop, steps,
                                                          arguments.table_offset, sums, fetch_fragments);
      // The largest tiles have no registers left for them. An opaque index keeps them in local memory.
      float4* totals = earlier + (kIsLargest ? opaque(0) : 0);
      NTX_UNROLL for (int i = 0; i < 2 * Octets; ++i)
          add(first > 0 ? totals[i] : float4{0, 0, 0, 0}, sums[i / 2][i % 2]);
      if (stop == steps) break;
      NTX_UNROLL for (int i = 0; i < 2 * Octets; ++i) totals[i] = take(sums[i / 2][i % 2]);
    }
  } else {
    multiply_steps<Arithmetic, Set, Octets, kIsLargest>(type, rows, first_step, end_step, end_step,
                                                        arguments.table_offset, sums, fetch_fragments);
    if (gridDim.z > 1 && !join_splits<Octets>(arguments.scratch, sums)) return;
  }

  // Looked up again, so that it takes no registers during the loop.
  const ProductList::Share share = arguments.list.find(opaque(blockIdx.y));
  const Product& product = share.product;
  const int row = first_row(share.block);
  float biases[4];
  NTX_UNROLL for (int i = 0; i < 4; ++i) {
    biases[i] = product.bias ? product.bias[lesser(row + 8 * i, product.rows - 1)] : 0;
  }
  const int first_token = blockIdx.x * Octets * kOctet + lane_index() % 4 * 2;
  float2 scales[Octets];
  NTX_UNROLL for (int octet = 0; octet < Octets; ++octet) {
    scales[octet] = *reinterpret_cast<const float2*>(arguments.input.scales + first_token + octet * kOctet);
  }
  NTX_UNROLL for (int octet = 0; octet < Octets; ++octet) {
    NTX_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const int token = first_token + octet * kOctet + odd;
      if (token >= arguments.tokens) return;
      float* out = product.out + size_t(token) * product.out_stride + row;
      const float scale = (odd ? scales[octet].y : scales[octet].x) * product.scale;
      NTX_UNROLL for (int i = 0; i < 4; ++i) {
        const float value = fmaf(sums[octet][i / 2][i % 2 * 2 + odd], scale, biases[i]);
        if (row + 8 * i < product.rows) write_output(product, out + 8 * i, value);
      }
    }
  }
}

struct Kernel {
  bool bytes;
  FormatSet set;
  int octets;
  bool in_turn;
  void (*run)(GemmArguments);
};

template <class Arithmetic, FormatSet Set, int Octets, bool InTurn = false>
constexpr Kernel kKernel{std::is_same_v<Arithmetic, Bytes>, Set, Octets, InTurn,
                         gemm_kernel<Arithmetic, Set, Octets, InTurn>};

constexpr FormatSet kBasic = FormatSet::kBasic, kExtended = FormatSet::kExtended;
constexpr int kInTurnOctets = kMaxOctets / 2;  // the most with registers for two sets of sums

// By rising size.
constexpr Kernel kKernels[] = {
    kKernel<Halves, kBasic, 2>,
    kKernel<Halves, kBasic, 4>,
    kKernel<Halves, kBasic, 8>,
    kKernel<Halves, kBasic, kMaxOctets>,
    kKernel<Halves, kExtended, 4>,
    kKernel<Halves, kExtended, 8>,
    kKernel<Halves, kExtended, kMaxOctets>,
    kKernel<Bytes, kBasic, Bytes::kOctets>,
    kKernel<Bytes, kExtended, Bytes::kOctets>,
    kKernel<Halves, kBasic, kInTurnOctets, true>,
    kKernel<Halves, kBasic, kMaxOctets, true>,
    kKernel<Halves, kExtended, kInTurnOctets, true>,
    kKernel<Bytes, kBasic, kInTurnOctets, true>,
    kKernel<Bytes, kExtended, kInTurnOctets, true>,
};

// The smallest that takes so many rows at once, or else the largest.
const Kernel& kernel_for(bool bytes, FormatSet set, int rows, bool in_turn) {
  const Kernel* found = nullptr;
  for (const Kernel& each : kKernels) {
    if (each.bytes != bytes || each.set != set || each.in_turn != in_turn) continue;
    if (!found || found->octets * kOctet < rows) found = &each;
  }
  return *found;
}

constexpr int kMostBlocksPerMultiprocessor = blocks_per_multiprocessor(1);

// With the stages of a common format, since the bits of a sum may not depend on the other products.
int blocks_at_once(const Card& card, int octets, int octet_bytes) {
  const size_t bytes = 2 * octets * octet_bytes + kThreads * Staging<format::Q4_K>::kPitch + kKiB;
  return card.multiprocessors * lesser(blocks_per_multiprocessor(octets), int(card.shared_bytes / bytes));
}

// The cheapest way to cut the sums so that all multiprocessors have work.
int choose_split_steps(int multiprocessors, int slots, int octets, int tiles, int steps) {
  const int most_splits =
      kMostBlocksPerMultiprocessor * multiprocessors * (kMaxOctets / greater(octets, 8)) / tiles;
  int best_steps = round_up(steps, 2);
  float best_cost = 1e30f;
  for (int splits = 1; splits <= greater(1, lesser(most_splits, 32)); ++splits) {
    const int split_steps = round_up(ceil_div(steps, splits), 2);
    if (ceil_div(steps, split_steps) != splits) continue;
    // In steps: starting and finishing a block, and for a split one, writing and adding up the parts.
    const float overhead = splits == 1 ? 2 : 3 + 0.4f * splits;
    const float cost = ceil_div(tiles * splits, slots) * (split_steps + overhead);
    if (cost < best_cost) best_cost = cost, best_steps = split_steps;
  }
  return best_steps;
}

// A product's size, apart from its rows of input.
struct Extent {
  const Card& card;
  bool bytes;
  FormatSet set;
  int outputs, steps;

  int octet_bytes() const { return bytes ? Bytes::kOctetBytes : Halves::kOctetBytes; }
  int octets(int rows) const { return kernel_for(bytes, set, rows, false).octets; }
  int tiles(int rows, int octets) const {
    return ceil_div(outputs, kBlockRows) * ceil_div(rows, octets * kOctet);
  }

  bool has_room_for_parts(int rows, int split_steps) const {
    // Each product can end in a partial tile.
    const size_t padded_outputs = (outputs / kBlockRows + kMaxProducts) * kBlockRows;
    return padded_outputs * round_up(rows, octets(rows) * kOctet) * ceil_div(steps, split_steps) *
               sizeof(float) <=
           gemm_parts_bytes(card.multiprocessors);
  }

  int split_steps(int rows) const {
    const int own = octets(rows);
    int chosen = choose_split_steps(card.multiprocessors, blocks_at_once(card, own, octet_bytes()), own,
                                    tiles(rows, own), steps);
    while (chosen < steps && !has_room_for_parts(rows, chosen)) chosen += 2;
    return chosen;
  }

  bool fills_card(int rows, int octets) const { return tiles(rows, octets) >= card.multiprocessors; }

  // For splits that were chosen for another number of rows.
  bool takes_in_turn(int rows, int split_steps) const {
    return split_steps < steps && (fills_card(rows, kInTurnOctets) || !has_room_for_parts(rows, split_steps));
  }
};

void launch_set(FormatSet set, Stream& stream, const Card& card, const InputView& input,
                const GemmInput& prepared, int total_outputs, std::span<const Product> products,
                const SplitScratch& scratch, bool exact) {
  const Extent extent{card, prepared.bytes, set, total_outputs, ceil_div(input.width, kDepth)};
  // Every exact pass cuts its sums as suits one row.
  const int split_steps =
      exact ? narrow_split_steps(card, total_outputs, input.width) : extent.split_steps(input.rows);
  const bool in_turn = exact && extent.takes_in_turn(input.rows, split_steps);
  const Kernel* kernel = &kernel_for(prepared.bytes, set, input.rows, in_turn);

  int stage_bytes = 0;
  for (const Product& product : products) stage_bytes = greater(stage_bytes, warp_stage_bytes(product.type));
  const auto table_offset = [&] { return 2 * kernel->octets * extent.octet_bytes() + kWarps * stage_bytes; };
  const auto shared_bytes = [&] { return size_t(table_offset() + shared_table_bytes(products)); };
  // F32 weights, or too few tiles for the card. Narrower ones change no result.
  if (shared_bytes() > kSharedLimit || (in_turn && !extent.fills_card(input.rows, kernel->octets)))
    kernel = &kernel_for(prepared.bytes, set, kMaxOctets / 2 * kOctet, in_turn);

  const ProductList list =
      list_products(products, [](const Product& each) { return ceil_div(each.rows, kBlockRows); });
  const dim3 grid(ceil_div(input.rows, kernel->octets * kOctet), list.blocks(),
                  in_turn ? 1 : ceil_div(extent.steps, split_steps));
  require(grid.z == 1 || grid.x * grid.y <= kCounters, "too many split tiles");
  stream.launch(kernel->run, {grid, kThreads, shared_bytes()},
                {list, prepared, scratch, input.rows, input.width, split_steps, stage_bytes, table_offset()});
}

}  // namespace

size_t gemm_parts_bytes(int multiprocessors) {
  return size_t(kMostBlocksPerMultiprocessor) * multiprocessors * kBlockRows * kMaxOctets * kOctet *
         sizeof(float);
}

void launch_gemm(Stream& stream, const Card& card, const InputView& input, const GemmInput& prepared,
                 int total_outputs, std::span<const Product> products, const SplitScratch& scratch,
                 bool exact) {
  if (input.rows <= kNarrowRows)
    return launch_narrow_gemm(stream, card, input, prepared, total_outputs, products);
  launch_by_set(products, [&](FormatSet set, std::span<const Product> chosen) {
    launch_set(set, stream, card, input, prepared, total_outputs, chosen, scratch, exact);
  });
}

void load_gemm_kernels() {
  load_gemm_input_kernels();
  load_narrow_gemm_kernels();
  for (const Kernel& kernel : kKernels) load_kernel(kernel.run);
}

}  // namespace ntx::cuda
