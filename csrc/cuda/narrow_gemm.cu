// The bits of the GEMM kernels, for at most eight rows of input.
//
// So few rows leave the time to memory. Each warp takes one split of a few weight rows through a pipeline of
// its own, and reads the activations straight into its operands. A block has all the splits of its rows.
#include <algorithm>

#include "cuda/expert_kernels.h"
#include "cuda/format_sets.h"
#include "cuda/gemm_bytes.cuh"

namespace ntx::cuda {
namespace {

using namespace gemm;

constexpr int kMostSplits = 8, kFewestWarps = 4;  // in a block
constexpr int kBusyWarps = 16;                    // in a multiprocessor

template <class F>
constexpr int kPitch = Staging<F, true>::kPitch;
template <class F>
constexpr int kBuffers = lesser(4, 2 * kPitch<format::F16> / kPitch<F>);

// Shared memory: the warps' buffers, the splits' sums, then a codebook or a lone row of input.
struct BlockLayout {
  int tile_rows, split_steps, splits, tiles, warp_bytes = 0, sums_offset, table_offset;
  size_t shared_bytes;

  // Each block copies a lone row, so such blocks are large.
  BlockLayout(int tile_rows, int width, int split_steps, std::span<const Product> products,
              int lone_row_bytes = 0)
      : tile_rows(tile_rows),
        split_steps(split_steps),
        splits(ceil_div(ceil_div(width, kDepth), split_steps)),
        tiles(lone_row_bytes > 0 ? kMostSplits / splits : ceil_div(kFewestWarps, splits)) {
    for (const Product& product : products) {
      with_format(product.type,
                  [&]<class F>(F) { warp_bytes = greater(warp_bytes, kBuffers<F> * tile_rows * kPitch<F>); });
    }
    sums_offset = splits * tiles * warp_bytes;
    table_offset = sums_offset + threads() * int(sizeof(float4));
    shared_bytes = table_offset + shared_table_bytes(products) + lone_row_bytes;
  }
  int threads() const { return splits * tiles * kWarp; }
  int blocks(int rows) const { return ceil_div(rows, tiles * tile_rows); }
};

// What a block multiplies. Its tokens lie in one octet of the input.
struct Task {
  Product product;
  int block;
  RowRange tokens;
};

struct Common {
  static constexpr bool kLone = false;

  GemmInput input;
  int width;
  BlockLayout layout;
};

struct DenseArguments : Common {
  static constexpr int kTileRows = 16;

  ProductList list;
  int tokens;

  __device__ __forceinline__ Task task() const {
    let_next_kernel_start();
    const ProductList::Share share = list.find(blockIdx.x);
    return {share.product, share.block, {0, tokens}};
  }
};

// One row of halves times the formats of Q4_K_M. It waits in shared memory, where its loads do not queue
// behind the weights. A kernel with all formats is slower to start, by as much as that gains.
struct LoneArguments : DenseArguments {
  static constexpr bool kLone = true;
  static constexpr unsigned kStepUnits = kDepth * 2 / 16;

  static bool takes(const Product& product) {
    return product.type == WeightType::Q4_K || product.type == WeightType::Q6_K;
  }

  __device__ __forceinline__ uint4* row() const {
    return reinterpret_cast<uint4*>(shared_memory() + layout.table_offset);
  }
  __device__ __forceinline__ void copy_row(unsigned steps) const {
    for (unsigned unit = threadIdx.x; unit < steps * kStepUnits; unit += blockDim.x) {
      const uint8_t* step =
          input.fragments + fragment_index(0, unit / kStepUnits, steps) * Halves::kOctetBytes;
      copy_async(row() + unit, step + (unit % kStepUnits / 4 * kWarp + unit % 4) * 16, true);
    }
    commit_copies();
    await_copies<0>();
    __syncthreads();
  }
  __device__ __forceinline__ void load(int step, Halves::Fragment& fragment) const {
    NTX_UNROLL for (int i = 0; i < 4; ++i) fragment.quarters[i] =
        row()[step * kStepUnits + i * 4 + lane_index() % 4];
  }
};

// The grid is (blocks of rows, parts, picks). As in gemv.cu, gate and up hold back later kernels until the
// picks are there, so down can start on its weights early.
struct PickedArguments : Common {
  static constexpr int kTileRows = 8;  // its sums have no splits, so this is the way to more warps

  ExpertProducts products;
  PickedExperts picked;
  int first_place;

  __device__ __forceinline__ Task task() const {
    if (!products.by_place()) await_inputs();
    let_next_kernel_start();
    const int place = first_place + blockIdx.z, part = products.first_part + blockIdx.y;
    const ListedExpert& job = picked.experts[picked.picks ? picked.picks[place].expert : place];
    return {{job.weights[part], products.types[blockIdx.y], products.outputs, job.biases[part],
             products.outs[blockIdx.y] + size_t(place) * products.outputs, 0, false, job.scales[part]},
            int(blockIdx.x),
            {products.by_place() ? int(blockIdx.z) : place / picked.active, 1}};
  }
};

// A warp copies its rows in the order in which they wait, so that adjacent lanes ask for adjacent bytes.
template <class F, int TileRows>
class RowCopier {
  using Stage = Staging<F, true>;
  static constexpr int kUnits = Stage::kPitch / 16, kCopies = ceil_div(TileRows * kUnits, kWarp);

 public:
  __device__ __forceinline__ RowCopier(int first_row, int last_row, int row_bytes) {
    NTX_UNROLL for (int i = 0; i < kCopies; ++i) {
      const int place = item(i) / kUnits, each = TileRows / 8;
      const int row = Stage::kUnit == 16 ? place : place / each + place % each * 8;
      offsets_[i] = lesser(first_row + row, last_row) * row_bytes;
    }
  }

  __device__ __forceinline__ void copy(const uint8_t* tile, unsigned step, int width, uint8_t* to) const {
    int bytes = Stage::kBytes;
    if (F::kWeights < kDepth) bytes = lesser(kDepth, width - int(step) * kDepth) / F::kWeights * F::kBytes;
    NTX_UNROLL for (int i = 0; i < kCopies; ++i) {
      const uint32_t start = offsets_[i] + step / Stage::kSteps * Stage::kBytes;
      const uint32_t own = start / Stage::kUnit * Stage::kUnit + item(i) % kUnits * 16;
      const bool wanted = item(i) < TileRows * kUnits && own < start + bytes;
      copy_line_async_if(wanted, to + 16 * item(i), tile + own);
    }
  }

 private:
  static __device__ __forceinline__ unsigned item(int copy) { return copy * kWarp + threadIdx.x % kWarp; }

  uint32_t offsets_[kCopies];
};

template <class Arithmetic, class F, class Arguments>
__device__ __forceinline__ void multiply_split(const Arguments& common, const Task& task, int first_row,
                                               int split, float (&sums)[4]) {
  constexpr int kSteps = Staging<F>::kSteps, kAhead = kBuffers<F> * kSteps, kTileRows = Arguments::kTileRows;
  const unsigned lane = lane_index();
  const BlockLayout& layout = common.layout;
  const int steps = ceil_div(common.width, kDepth), row_bytes = common.width / F::kWeights * F::kBytes;
  const int first_step = split * layout.split_steps,
            end_step = lesser(steps, first_step + layout.split_steps);
  const int skipped = task.block * layout.tiles * kTileRows;
  WeightRows<kTileRows / 8, true> rows{
      task.product.weights + size_t(skipped) * row_bytes, {}, common.width, 0};
  NTX_UNROLL for (int i = 0; i < kTileRows / 8; ++i) {
    rows.offsets[i] = (lesser(first_row + 8 * i, task.product.rows - 1) - skipped) * row_bytes;
  }
  const auto choose_buffer = [&](int buffer) {
    rows.warp_stage = warp_index() * layout.warp_bytes + buffer * kTileRows * kPitch<F>;
  };
  const RowCopier<F, kTileRows> copier(first_row - lane / 4 - skipped, task.product.rows - 1 - skipped,
                                       row_bytes);
  const auto fetch = [&](int step) {
    if (step < end_step) copier.copy(rows.tile, step, common.width, shared_memory() + rows.warp_stage);
    commit_copies();
  };
  start_table_copy<F>(layout.table_offset);
  NTX_UNROLL for (int buffer = 0; buffer < kBuffers<F>; ++buffer) {
    choose_buffer(buffer);
    fetch(first_step + buffer * kSteps);
  }
  await_inputs();
  if constexpr (F::kCoded) {
    await_copies<kBuffers<F> - 1>();
    __syncthreads();
  }

  const RowRange tokens{task.tokens.first % kOctet, task.tokens.count};
  typename Arithmetic::Fragment fragments[kSteps];
  const auto load_fragments = [&](int step) {
    NTX_UNROLL for (int i = 0; i < kSteps; ++i) {
      const size_t index = fragment_index(task.tokens.first / kOctet, lesser(step + i, steps - 1), steps);
      fragments[i].load(common.input.fragments + index * Arithmetic::kOctetBytes, tokens);
    }
  };
  if constexpr (Arguments::kLone) {
    common.copy_row(steps);
  } else {
    load_fragments(first_step);
  }
  for (int step = first_step, buffer = 0; step < end_step;
       step += kSteps, buffer = (buffer + 1) % kBuffers<F>) {
    choose_buffer(buffer);
    await_copies<kBuffers<F> - 1>();
    __syncwarp();
    NTX_UNROLL for (int i = 0; i < kSteps; ++i) {
      Arithmetic operand;
      if constexpr (Arguments::kLone) common.load(step + i, fragments[i]);
      rows.template unpack<F>(step / kSteps * kSteps + i, lane, shared_table(layout.table_offset), operand);
      if (Arguments::kTileRows == 8) operand.repeat_first_row();
      operand.multiply(fragments[i], sums);
    }
    // Loads return in order, so these go before the weights, which take longer.
    if (!Arguments::kLone) load_fragments(step + kSteps);
    __syncwarp();
    fetch(step + kAhead);
  }
}

template <class Arithmetic, FormatSet Set, class Arguments>
__global__ void __launch_bounds__(kMostSplits* kWarp, kBusyWarps / kMostSplits)
    narrow_kernel(const __grid_constant__ Arguments arguments) {
  const Task task = arguments.task();
  const BlockLayout& layout = arguments.layout;
  const int split = warp_index() % layout.splits;
  const int row =
      (task.block * layout.tiles + warp_index() / layout.splits) * Arguments::kTileRows + lane_index() / 4;
  float sums[4] = {};
  const auto multiply = [&]<class F>(F) {
    if constexpr (Arithmetic::template kTakes<F>)
      multiply_split<Arithmetic, F>(arguments, task, row, split, sums);
  };
  if constexpr (Arguments::kLone) {
    task.product.type == WeightType::Q4_K ? multiply(format::Q4_K{}) : multiply(format::Q6_K{});
  } else {
    with_format<Set>(task.product.type, multiply);
  }
  if (layout.splits > 1) {
    float4* parts = reinterpret_cast<float4*>(shared_memory() + layout.sums_offset) + threadIdx.x;
    *parts = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (split > 0) return;
    for (int later = 1; later < layout.splits; ++later) {
      const float4 four = parts[later * kWarp];
      sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
    }
  }
  const Product& product = task.product;
  NTX_UNROLL for (int i = 0; i < Arguments::kTileRows / 4; ++i) {
    const int own_row = row + i / 2 * 8, token = lane_index() % 4 * 2 + i % 2;
    if (own_row >= product.rows || token >= task.tokens.count) continue;
    const float scale = arguments.input.scales[task.tokens.first + token] * product.scale;
    write_output(product, product.out + size_t(token) * product.out_stride + own_row,
                 fmaf(sums[i], scale, product.bias ? product.bias[own_row] : 0));
  }
}

// By whether it multiplies bytes, and by set.
template <class Arguments>
constexpr void (*kKernels[2][2])(Arguments) = {{narrow_kernel<Halves, FormatSet::kBasic, Arguments>,
                                                narrow_kernel<Halves, FormatSet::kExtended, Arguments>},
                                               {narrow_kernel<Bytes, FormatSet::kBasic, Arguments>,
                                                narrow_kernel<Bytes, FormatSet::kExtended, Arguments>}};

constexpr auto kLoneKernel = narrow_kernel<Halves, FormatSet::kBasic, LoneArguments>;

template <class Arguments>
void launch(Stream& stream, FormatSet set, dim3 grid, const Arguments& arguments) {
  stream.launch(
      kKernels<Arguments>[arguments.input.bytes][set == FormatSet::kExtended],
      { grid, arguments.layout.threads(), arguments.layout.shared_bytes }, arguments);
}

}  // namespace

int narrow_split_steps(const Card& card, int outputs, int width) {
  const int splits = kBusyWarps * card.multiprocessors / ceil_div(outputs, DenseArguments::kTileRows);
  return round_up(ceil_div(ceil_div(width, kDepth), greater(1, lesser(splits, kMostSplits))), 2);
}

void launch_narrow_gemm(Stream& stream, const Card& card, const InputView& input, const GemmInput& prepared,
                        int total_outputs, std::span<const Product> products) {
  const auto arguments_for = [&](std::span<const Product> chosen, int lone_row_bytes) {
    const BlockLayout layout(DenseArguments::kTileRows, input.width,
                             narrow_split_steps(card, total_outputs, input.width), chosen, lone_row_bytes);
    const ProductList list =
        list_products(chosen, [&](const Product& each) { return layout.blocks(each.rows); });
    return DenseArguments{{prepared, input.width, layout}, list, input.rows};
  };
  if (input.rows == 1 && !prepared.bytes && std::ranges::all_of(products, LoneArguments::takes)) {
    const LoneArguments lone{arguments_for(products, 2 * input.width)};
    if (lone.layout.shared_bytes <= kSharedLimit)
      return stream.launch(kLoneKernel,
                           {dim3(lone.list.blocks()), lone.layout.threads(), lone.layout.shared_bytes}, lone);
  }
  launch_by_set(products, [&](FormatSet set, std::span<const Product> chosen) {
    const DenseArguments dense = arguments_for(chosen, 0);
    launch(stream, set, dim3(dense.list.blocks()), dense);
  });
}

void launch_picked_gemm(Stream& stream, const GroupedInput& input, const ExpertProducts& products,
                        const PickedExperts& picked, int places) {
  if (products.mixes_sets()) {
    for (int i = 0; i < products.parts; ++i)
      launch_picked_gemm(stream, input, products.only(i), picked, places);
    return;
  }
  const BlockLayout layout(PickedArguments::kTileRows, input.width,
                           round_up(ceil_div(input.width, kDepth), 2), products.formats());
  launch(stream, set_of(products.types[0]), dim3(layout.blocks(products.outputs), products.parts, places),
         PickedArguments{{input.prepared, input.width, layout}, products, picked, input.first_place});
}

void load_narrow_gemm_kernels() {
  load_kernel(kLoneKernel);
  for (int i = 0; i < 4; ++i) {
    load_kernel(kKernels<DenseArguments>[i / 2][i % 2]);
    load_kernel(kKernels<PickedArguments>[i / 2][i % 2]);
  }
}

}  // namespace ntx::cuda
