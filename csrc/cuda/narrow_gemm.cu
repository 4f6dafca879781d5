// The bits of the GEMM kernels, for at most eight rows of input.
//
// So few rows leave the time to memory. Each warp takes one split of a few weight rows through a pipeline of
// its own, and reads the activations straight into its operands. A block has all the splits of its rows.
// With a lone token it prepares the input too, while its first weights arrive.
#include "cuda/expert_kernels.h"
#include "cuda/format_sets.h"
#include "cuda/gemm_input.cuh"

namespace ntx::cuda {
namespace {

using namespace gemm;

constexpr int kWidestLoneInput = 8192;            // beyond it, that costs each block more than a launch does
constexpr int kMostSplits = 8, kFewestWarps = 4;  // in a block
constexpr int kBusyWarps = 16;                    // in a multiprocessor

template <class F>
using Stage = Staging<F, true>;
template <class F>
constexpr int kBuffers = lesser(4, 2 * Stage<format::F16>::kPitch / Stage<F>::kPitch);

// Shared memory: the warps' buffers, the splits' sums, a lone token with its notes, then a codebook.
struct BlockLayout {
  int tile_rows, split_steps, splits, tiles, warp_bytes = 0, sums_offset, token_offset, notes_offset,
                                             table_offset;
  size_t shared_bytes;

  // A lone token takes so many bytes.
  BlockLayout(int tile_rows, int width, int split_steps, int token_bytes, std::span<const Product> products)
      : tile_rows(tile_rows),
        split_steps(split_steps),
        splits(ceil_div(ceil_div(width, kDepth), split_steps)),
        tiles(ceil_div(kFewestWarps, splits)) {
    for (const Product& product : products) {
      with_format(product.type, [&]<class F>(F) {
        warp_bytes = greater(warp_bytes, kBuffers<F> * tile_rows * Stage<F>::kPitch);
      });
    }
    sums_offset = splits * tiles * warp_bytes;
    token_offset = sums_offset + threads() * int(sizeof(float4));
    notes_offset = token_offset + token_bytes;
    table_offset = notes_offset + span_notes_bytes(width);
    shared_bytes = table_offset + shared_table_bytes(products);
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
  GemmInput input;
  InputView raw;  // without values, the input has been prepared
  BlockLayout layout;
};

// A lone token's steps take the places of an octet's tokens.
int lone_token_bytes(const InputView& raw, const GemmInput& input) {
  const int octet_bytes = input.bytes ? Bytes::kOctetBytes : Halves::kOctetBytes;
  return raw.values ? ceil_div(raw.width, kOctet * kDepth) * octet_bytes : 0;
}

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

// A warp's way through its split of some weight rows.
template <class Arithmetic, int TileRows>
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(const Common& common, const Task& task, int first_row, int split)
      : common_(common),
        task_(task),
        first_row_(first_row),
        first_step_(split * common.layout.split_steps),
        end_step_(lesser(ceil_div(common.raw.width, kDepth), first_step_ + common.layout.split_steps)) {
    const unsigned token = task.tokens.first;
    const size_t index = fragment_index(token / kOctet, 0, ceil_div(common.raw.width, kDepth));
    input_ = {common.input.fragments + index * Arithmetic::kOctetBytes, int(token % kOctet)};
    if (!common.raw.values) return;
    input_ = {shared_memory() + common.layout.token_offset, 0};
    step_bits_ = 3, octet_stride_ = Arithmetic::kOctetBytes;
  }

  __device__ __forceinline__ StepPlace place_of(unsigned step) const {
    return {input_.octet + (step >> step_bits_) * octet_stride_,
            int(input_.token + (step & lowest_bits(step_bits_)))};
  }

  template <class F>
  __device__ __forceinline__ void start() {
    const int row_bytes = common_.raw.width / F::kWeights * F::kBytes;
    const int skipped = task_.block * common_.layout.tiles * TileRows;
    rows_ = {task_.product.weights + size_t(skipped) * row_bytes, {}, common_.raw.width, 0};
    NTX_UNROLL for (int i = 0; i < TileRows / 8; ++i) {
      rows_.offsets[i] = (lesser(first_row_ + 8 * i, task_.product.rows - 1) - skipped) * row_bytes;
    }
    start_table_copy<F>(common_.layout.table_offset);
    NTX_UNROLL for (int buffer = 0; buffer < kBuffers<F>; ++buffer) {
      choose_buffer<F>(buffer);
      fetch<F>(first_step_ + buffer * Stage<F>::kSteps);
    }
  }

  template <class F>
  __device__ __forceinline__ void multiply(float (&sums)[4]) {
    constexpr int kSteps = Stage<F>::kSteps;
    if constexpr (F::kCoded) {
      await_copies<kBuffers<F> - 1>();
      __syncthreads();
    }
    for (int step = first_step_, buffer = 0; step < end_step_;
         step += kSteps, buffer = (buffer + 1) % kBuffers<F>) {
      typename Arithmetic::Fragment fragments[kSteps];
      NTX_UNROLL for (int i = 0; i < kSteps; ++i) {
        const StepPlace place = place_of(step + i);
        fragments[i].load(place.octet, {place.token, task_.tokens.count});
      }
      choose_buffer<F>(buffer);
      await_copies<kBuffers<F> - 1>();
      __syncwarp();
      NTX_UNROLL for (int i = 0; i < kSteps; ++i) {
        Arithmetic operand;
        rows_.template unpack<F>(step / kSteps * kSteps + i, lane_index(),
                                 shared_table(common_.layout.table_offset), operand);
        if (TileRows == 8) operand.repeat_first_row();
        operand.multiply(fragments[i], sums);
      }
      __syncwarp();
      fetch<F>(step + kBuffers<F> * kSteps);
    }
  }

 private:
  template <class F>
  __device__ __forceinline__ void choose_buffer(int buffer) {
    rows_.warp_stage = warp_index() * common_.layout.warp_bytes + buffer * TileRows * Stage<F>::kPitch;
  }
  template <class F>
  __device__ __forceinline__ void fetch(int step) const {
    if (step < end_step_) rows_.template fetch<F>(step, lane_index());
    commit_copies();
  }

  const Common& common_;
  const Task& task_;
  const int first_row_, first_step_, end_step_;
  StepPlace input_;                                                               // of the first step
  unsigned step_bits_ = 0, octet_stride_ = kMaxOctets * Arithmetic::kOctetBytes;  // those bits choose a token
  WeightRows<TileRows / 8, true> rows_;
};

template <class Arithmetic, FormatSet Set, class Arguments>
__global__ void __launch_bounds__(kMostSplits* kWarp, kBusyWarps / kMostSplits)
    narrow_kernel(const __grid_constant__ Arguments arguments) {
  const Task task = arguments.task();
  const BlockLayout& layout = arguments.layout;
  const InputView& raw = arguments.raw;
  const int split = warp_index() % layout.splits;
  const int row =
      (task.block * layout.tiles + warp_index() / layout.splits) * Arguments::kTileRows + lane_index() / 4;
  Pipeline<Arithmetic, Arguments::kTileRows> pipeline(arguments, task, row, split);
  if (raw.norm && blockIdx.x + blockIdx.y + blockIdx.z == 0)
    prefetch_all(raw.norm, raw.width * sizeof(float));
  with_format<Set>(task.product.type, [&]<class F>(F) {
    if constexpr (Arithmetic::template kTakes<F>) pipeline.template start<F>();
  });
  await_inputs();
  float lone_scale = 0;
  if (raw.values) {
    float2* notes = reinterpret_cast<float2*>(shared_memory() + layout.notes_offset);
    lone_scale = write_row<Arithmetic, 2>(raw, task.tokens.first, notes,
                                          [&](int step) { return pipeline.place_of(step); });
    __syncthreads();
  }
  float sums[4] = {};
  with_format<Set>(task.product.type, [&]<class F>(F) {
    if constexpr (Arithmetic::template kTakes<F>) pipeline.template multiply<F>(sums);
  });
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
    const float scale =
        (raw.values ? lone_scale : arguments.input.scales[task.tokens.first + token]) * product.scale;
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

template <class Arguments>
void launch(Stream& stream, FormatSet set, dim3 grid, const Arguments& arguments) {
  stream.launch(
      kKernels<Arguments>[arguments.input.bytes][set == FormatSet::kExtended],
      { grid, arguments.layout.threads(), arguments.layout.shared_bytes }, arguments);
}

}  // namespace

bool gemm_prepares_lone_token(int width) { return width <= kWidestLoneInput; }

int narrow_split_steps(const Card& card, int outputs, int width) {
  const int splits = kBusyWarps * card.multiprocessors / ceil_div(outputs, DenseArguments::kTileRows);
  return round_up(ceil_div(ceil_div(width, kDepth), greater(1, lesser(splits, kMostSplits))), 2);
}

void launch_narrow_gemm(Stream& stream, const Card& card, const InputView& input, const GemmInput& prepared,
                        int total_outputs, std::span<const Product> products) {
  const InputView raw = gemm_wants_input(input) ? InputView{.width = input.width} : input;
  launch_by_set(products, [&](FormatSet set, std::span<const Product> chosen) {
    const BlockLayout layout(DenseArguments::kTileRows, input.width,
                             narrow_split_steps(card, total_outputs, input.width),
                             lone_token_bytes(raw, prepared), chosen);
    const ProductList list =
        list_products(chosen, [&](const Product& each) { return layout.blocks(each.rows); });
    launch(stream, set, dim3(list.blocks()), DenseArguments{{prepared, raw, layout}, list, input.rows});
  });
}

void launch_picked_gemm(Stream& stream, const InputView& input, const GemmInput& prepared,
                        const ExpertProducts& products, const PickedExperts& picked, RowRange places) {
  if (products.mixes_sets()) {
    for (int i = 0; i < products.parts; ++i)
      launch_picked_gemm(stream, input, prepared, products.only(i), picked, places);
    return;
  }
  const InputView raw = gemm_prepares_lone_token(input.width) ? input : InputView{.width = input.width};
  const BlockLayout layout(PickedArguments::kTileRows, input.width,
                           round_up(ceil_div(input.width, kDepth), 2), lone_token_bytes(raw, prepared),
                           products.formats());
  launch(stream, set_of(products.types[0]),
         dim3(layout.blocks(products.outputs), products.parts, places.count),
         PickedArguments{{prepared, raw, layout}, products, picked, places.first});
}

void load_narrow_gemm_kernels() {
  for (int i = 0; i < 4; ++i) {
    load_kernel(kKernels<DenseArguments>[i / 2][i % 2]);
    load_kernel(kKernels<PickedArguments>[i / 2][i % 2]);
  }
}

}  // namespace ntx::cuda
