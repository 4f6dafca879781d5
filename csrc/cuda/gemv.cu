// One row of activations times quantised weights: the kernel that sets the speed of resident decoding.
//
// Each warp takes whole weight rows, a chunk at a time, through a private pipeline in shared memory. That
// gives every format 16-byte loads however its blocks are aligned, and has the first weights on their way
// while the block is still quantising its activations. Rows of half a chunk or less go in bundles, so that
// all lanes have work. That changes no bit.
#include <algorithm>
#include <array>

#include "cuda/block.cuh"
#include "cuda/expert_kernels.h"
#include "cuda/shared_table.cuh"
#include "quant/group.h"

namespace ntx::cuda {
namespace {

constexpr int kChunk = 2 * kGroup * kWarp;  // weights: two groups for each lane
constexpr int kMaxWarps = 16;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kStages = 2;  // more only crowd out warps
constexpr int kMaxChunkBytes = kChunk / format::Q8_0::kWeights * format::Q8_0::kBytes;
constexpr int kStagePadding = 32;  // a chunk starts anywhere in 16 bytes, and is read in whole words

// A warp takes 1 << this of a matrix's rows at once.
NTX_INLINE int bundle_doublings(int width, int rows) {
  int doublings = 0;
  while (greater(width, 2 * kGroup) << doublings <= kChunk / 2 && (rows >> doublings) % 2 == 0) ++doublings;
  return doublings;
}

struct GroupScale {
  float scale;
  int16_t sums[2];  // of the quants of each half
};

// Activations as int8. Quants are ordered so that the lanes of a warp read adjacent 16-byte units.
struct Image {
  uint4* quants;
  GroupScale* scales;

  __device__ __forceinline__ Image(uint8_t* bytes, int width)
      : quants(reinterpret_cast<uint4*>(bytes)),
        scales(reinterpret_cast<GroupScale*>(bytes + round_up(width, kChunk))) {}

  static NTX_INLINE int bytes(int width) {
    return round_up(width, kChunk) + round_up(width / kGroup * int(sizeof(GroupScale)), 16);
  }
  static __device__ __forceinline__ int place(int chunk, int lane, int quarter) {
    return (chunk * 4 + quarter) * kWarp + lane;
  }

  // Two adjacent lanes make a group. All of a warp's lanes call this; those past the row write nothing.
  __device__ __forceinline__ float quantize(const InputView& input, int unit) const {
    const bool inside = unit * 16 < input.width;
    float values[16];
    const float squares = warp_sum<2>(load_inputs(input, 0, inside ? unit * 16 : 0, values));
    float peak = 0, poison = 0;
    NTX_UNROLL for (int i = 0; i < 16; ++i) {
      peak = fmaxf(peak, fabsf(values[i]));
      poison = fmaf(values[i], 0, poison);  // fmaxf drops NaN, which must reach the logits to be noticed
    }
    const float scale = warp_max<2>(peak) * (1.0f / 127) + warp_sum<2>(poison);
    const float inverse = scale > 1e-30f ? __fdividef(1, scale) : 0;
    uint32_t words[4];
    int sum = 0;
    NTX_UNROLL for (int i = 0; i < 4; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low byte.
      const auto quant = [&](int j) {
        return bits_as<uint32_t>(fmaf(values[4 * i + j], inverse, 12582912.0f));
      };
      words[i] =
          pick_bytes(pick_bytes(quant(0), quant(1), 0x40), pick_bytes(quant(2), quant(3), 0x40), 0x5410);
      sum = dot4(kEveryByte, words[i], sum);
    }
    if (inside) {
      quants[place(unit / 128, unit % 128 / 4, unit % 4)] = {words[0], words[1], words[2], words[3]};
      scales[unit / 2].sums[unit % 2] = int16_t(sum);
      if (unit % 2 == 0) scales[unit / 2].scale = scale;
    }
    return squares;
  }
};

struct GateArguments {
  InputView input;
  uint8_t* image;
};

__global__ void gate_kernel(const GateArguments arguments) {
  begin_kernel();
  Image(arguments.image, arguments.input.width)
      .quantize(arguments.input, blockIdx.x * blockDim.x + threadIdx.x);
}

// Walks a warp's rows chunk by chunk, ahead of the arithmetic.
struct Fetcher {
  const uint8_t* row;
  size_t row_step;
  int rows_left, row_bytes, chunk_bytes, offset;

  template <int MaxBytes>
  __device__ __forceinline__ void fetch(uint8_t* stage) {
    if (rows_left > 0) {
      const int skew = reinterpret_cast<uintptr_t>(row) % 16;
      const int bytes = skew + lesser(chunk_bytes, row_bytes - offset) - 16 * lane_index();
      const uint8_t* from = row + (offset - skew + 16 * lane_index());
      NTX_UNROLL for (int at = 0; at < MaxBytes + 16; at += 16 * kWarp) {
        if (at < bytes) copy_async(stage + 16 * lane_index() + at, from + at);
      }
      offset += chunk_bytes;
      if (offset >= row_bytes) offset = 0, row += row_step, --rows_left;
    }
    commit_copies();
  }
};

// What the products of a launch have in common.
struct Common {
  InputView input;
  const uint8_t* image;  // null: the kernel quantises the input
  int stage_bytes, table_offset;
};

// Shared memory: the image, each group's sum of squares if there is a norm, the warps' stages, then a
// codebook.
NTX_INLINE int stages_offset(const InputView& input) {
  return Image::bytes(input.width) + (input.norm ? round_up(input.width / kGroup * 4, 16) : 0);
}

// Returns the factor that the norm puts on every output.
template <FormatSet Set>
__device__ __forceinline__ float prepare_image(const Common& arguments) {
  const InputView& input = arguments.input;
  const Image image(shared_memory(), input.width);
  float* squares = reinterpret_cast<float*>(shared_memory() + Image::bytes(input.width));
  if (arguments.image) {
    for (int i = threadIdx.x; i < Image::bytes(input.width) / 16; i += blockDim.x) {
      copy_async(image.quants + i, arguments.image + 16 * i);
    }
    commit_copies();
    await_copies<0>();
  } else {
    for (int unit = threadIdx.x; unit < round_up(input.width / 16, kWarp); unit += blockDim.x) {
      const float group_squares = image.quantize(input, unit);
      if (input.norm && unit % 2 == 0 && unit * 16 < input.width) squares[unit / 2] = group_squares;
    }
  }
  if (Set != FormatSet::kBasic) await_copies<kStages>();  // the codebook, which went before the weights
  __syncthreads();
  if (!input.norm) return 1;
  // In an order that does not depend on the size of the block.
  float total = 0;
  for (int group = lane_index(); group < input.width / kGroup; group += kWarp) total += squares[group];
  return inverse_rms(warp_sum(total), input.width, input.norm_epsilon);
}

template <class F>
__device__ __forceinline__ float add_group(const Group& group, const uint4 (&activations)[2], float scale,
                                           uint32_t packed_sums, float total) {
  const int sums[2] = {int16_t(packed_sums), int(packed_sums) >> 16};
  int dots[2];
  NTX_UNROLL for (int half = 0; half < 2; ++half) {
    const uint32_t* quants = group.quants.at + 4 * half;
    const uint4& four = activations[half];
    dots[half] = dot4(quants[0], four.x, -F::kZero * sums[half]);
    dots[half] = dot4(quants[3], four.w, dot4(quants[2], four.z, dot4(quants[1], four.y, dots[half])));
  }
  float value;
  if constexpr (F::kScaleSpan == kGroup) {
    value = group.scale[0] * float(dots[0] + dots[1]);
    if constexpr (F::kMinSign != 0) value = fmaf(group.offset[0], float(sums[0] + sums[1]), value);
  } else {
    value = fmaf(group.scale[0], float(dots[0]), group.scale[1] * float(dots[1]));
    if constexpr (F::kMinSign != 0) {
      value = fmaf(group.offset[0], float(sums[0]), fmaf(group.offset[1], float(sums[1]), value));
    }
  }
  return fmaf(value, scale, total);
}

// `first_row`, `row_step` and the fetcher count bundles.
template <class F, bool Narrow>
__device__ __forceinline__ void multiply_rows(const Common& arguments, const Product& product, int doublings,
                                              int first_row, int row_step, Fetcher fetcher, uint8_t* stages,
                                              float factor) {
  constexpr int kChunkBytes = kChunk / F::kWeights * F::kBytes;
  const Image image(shared_memory(), arguments.input.width);
  const int groups = arguments.input.width / kGroup;
  const uint32_t* table = shared_table(arguments.table_offset);
  unsigned stage = 0;

  for (int index = first_row; index << doublings < product.rows; index += row_step) {
    // Worked out anew, since there are no registers to keep them in.
    const unsigned own = Narrow ? opaque(threadIdx.x) % kWarp : lane_index();
    const unsigned lanes = kWarp >> doublings, lane = own & (lanes - 1), member = (own << doublings) / kWarp;
    const int row = (index << doublings) + member;
    const int skew = (F::kAlign == 16 ? 0 : unsigned(index) * unsigned(fetcher.row_bytes) % 16) +
                     member * (fetcher.row_bytes >> doublings);
    const float bias = product.bias ? product.bias[row] : 0;
    float total = 0;
    for (int chunk = 0; chunk * 2 * kWarp < groups; ++chunk) {
      await_copies<kStages - 1>();
      __syncwarp();
      // Lanes past the end of the row unpack whatever is there, and then add nothing.
      uint8_t* bytes = stages + stage * arguments.stage_bytes;
      const Group pair[2] = {unpack_group<F>(bytes + skew, lane, 0, table),
                             unpack_group<F>(bytes + skew, lane, 1, table)};
      __syncwarp();
      fetcher.fetch<kChunkBytes>(bytes);
      stage = (stage + 1) % kStages;

      const int group = 2 * (chunk * kWarp + lane);
      if (group >= groups) continue;
      const uint4 scales = reinterpret_cast<const uint4*>(image.scales)[group / 2];
      const uint4* quants = image.quants + Image::place(chunk, lane, 0);
      total = add_group<F>(pair[0], {quants[0], quants[kWarp]}, bits_as<float>(scales.x), scales.y, total);
      if (F::kGroups == 1 && group + 1 >= groups) continue;
      total = add_group<F>(pair[1], {quants[2 * kWarp], quants[3 * kWarp]}, bits_as<float>(scales.z),
                           scales.w, total);
    }
    NTX_UNROLL for (unsigned step = kWarp / 2; step > 0; step /= 2) {
      if (step < lanes) total += __shfl_xor_sync(kAllLanes, total, step);
    }
    if (lane == 0) write_output(product, product.out + row, fmaf(total, factor, bias));
  }
}

template <FormatSet Set, bool Narrow>
__device__ __forceinline__ void multiply_share(const Common& arguments, const ProductList::Share& share) {
  let_next_kernel_start();
  const Product& product = share.product;
  const BlockShape shape = block_shape<Set>(product.type);
  const int doublings = Narrow ? bundle_doublings(arguments.input.width, product.rows) : 0;
  const int row_bytes = arguments.input.width / shape.weights * shape.bytes << doublings;
  // Neighbouring rows go to different blocks, so that a few rows more or less spread over all of them.
  const int first_row = warp_index() * share.blocks + share.block;
  const int row_step = share.blocks * int(blockDim.x / kWarp);

  Fetcher fetcher{product.weights + size_t(first_row) * row_bytes,
                  size_t(row_step) * row_bytes,
                  ceil_div((product.rows >> doublings) - first_row, row_step),
                  row_bytes,
                  kChunk / shape.weights * shape.bytes,
                  0};
  uint8_t* stages =
      shared_memory() + stages_offset(arguments.input) + warp_index() * kStages * arguments.stage_bytes;
  if constexpr (Set != FormatSet::kBasic) {
    with_format<Set>(product.type, [&]<class F>(F) { start_table_copy<F>(arguments.table_offset); });
    commit_copies();
  }
  for (int stage = 0; stage < kStages; ++stage) {
    fetcher.fetch<kMaxChunkBytes>(stages + stage * arguments.stage_bytes);
  }

  await_inputs();
  const float factor = prepare_image<Set>(arguments) * product.scale;
  with_format<Set>(product.type, [&]<class F>(F) {
    if constexpr (F::kQuantized)
      multiply_rows<F, Narrow>(arguments, product, doublings, first_row, row_step, fetcher, stages, factor);
  });
}

struct GemvArguments {
  ProductList list;
  Common common;
};

// Two blocks' worth of registers fit a multiprocessor, so that the next kernel can start beside this one.
template <FormatSet Set, bool Narrow>
__global__ void __launch_bounds__(kMaxWarps* kWarp, kBlocksPerMultiprocessor)
    gemv_kernel(const __grid_constant__ GemvArguments arguments) {
  // By its index, so that the product stays among the arguments. There are no registers for all of it.
  const ProductList& list = arguments.list;
  int index = 0, first = 0;
  while (int(blockIdx.x) >= list.ends[index]) first = list.ends[index++];
  multiply_share<Set, Narrow>(arguments.common,
                              {list.products[index], int(blockIdx.x) - first, list.ends[index] - first});
}

constexpr size_t kBatch = 32;

struct BatchArguments {
  RowProduct products[kBatch];
  Common common;
  int weight_rows;
};

template <FormatSet Set, bool Narrow = false>
__device__ __forceinline__ void multiply_own_row(Common common, const RowProduct& own, int weight_rows) {
  const size_t offset = size_t(own.input_row) * common.input.width;
  common.input.values += offset;
  if (common.input.up) common.input.up += offset;
  multiply_share<Set, Narrow>(common,
                              {{own.weights, own.type, weight_rows, own.bias, own.out, 0, false, own.scale},
                               int(blockIdx.x),
                               int(gridDim.x)});
}

template <FormatSet Set>
__global__ void __launch_bounds__(kMaxWarps* kWarp, kBlocksPerMultiprocessor)
    batch_kernel(const __grid_constant__ BatchArguments arguments) {
  multiply_own_row<Set>(arguments.common, arguments.products[blockIdx.y], arguments.weight_rows);
}

struct PickedArguments {
  Common common;
  ExpertProducts products;
  PickedExperts picked;
  int later_row_bytes;  // of the down matrices, if those come next
};

// The grid is (shares of the rows, picks, parts). Which weights to read is an input of gate and up. They hold
// back later kernels until they have it, so down can start on its weights early.
template <FormatSet Set, bool Narrow>
__global__ void __launch_bounds__(kMaxWarps* kWarp, kBlocksPerMultiprocessor)
    picked_kernel(const __grid_constant__ PickedArguments arguments) {
  const ExpertProducts& products = arguments.products;
  if (!products.by_place()) {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0)
      prefetch_all(arguments.picked.experts, arguments.picked.count * sizeof(ListedExpert));
    await_inputs();
  }
  const int place = blockIdx.y, part = products.first_part + blockIdx.z;
  const Pick* picks = arguments.picked.picks;
  const ListedExpert& job = arguments.picked.experts[picks ? picks[place].expert : place];
  if (job.rows[part] == 0) return begin_kernel();
  const RowProduct own{job.weights[part],
                       job.biases[part],
                       products.outs[blockIdx.z] + size_t(place) * products.outputs,
                       products.by_place() ? place : place / arguments.picked.active,
                       products.types[blockIdx.z],
                       job.scales[part]};
  multiply_own_row<Set, Narrow>(arguments.common, own, job.rows[part]);
  // Memory would be idle between the two kernels.
  const int bytes = job.rows[kDown] * arguments.later_row_bytes, blocks = gridDim.x * gridDim.z;
  const int own_bytes = round_up(ceil_div(bytes, blocks), 128),
            first = (blockIdx.z * gridDim.x + blockIdx.x) * own_bytes;
  if (!job.in_ram) prefetch_all(job.weights[kDown] + first, lesser(own_bytes, bytes - first));
}

// In the order of BlockSizes::kernel(). The codebook formats leave no registers for bundles.
constexpr std::array kGemvKernels{gemv_kernel<FormatSet::kAll, false>, gemv_kernel<FormatSet::kBasic, false>,
                                  gemv_kernel<FormatSet::kBasic, true>};
constexpr std::array kPickedKernels{picked_kernel<FormatSet::kAll, false>,
                                    picked_kernel<FormatSet::kBasic, false>,
                                    picked_kernel<FormatSet::kBasic, true>};

struct BlockSizes {
  int stage_bytes = 0, warps, blocks;  // as many blocks as the card holds at once
  size_t shared_bytes;
  int table_offset;
  bool basic = true;  // or else the kernel for all formats runs: a second launch would cost more
  bool bundles;

  int kernel() const { return basic + bundles; }

  template <class Products>
  BlockSizes(const Card& card, const InputView& input, const Products& products) {
    for (const auto& product : products) {
      stage_bytes = greater(stage_bytes, int(block_shape(product.type).bytes_for(kChunk)) + kStagePadding);
      basic &= set_of(product.type) == FormatSet::kBasic;
    }
    bundles = basic && 2 * input.width <= kChunk;
    const int table_bytes = shared_table_bytes(products);
    warps =
        lesser(kMaxWarps, (int(kSharedLimit) - stages_offset(input) - table_bytes) / (kStages * stage_bytes));
    table_offset = stages_offset(input) + warps * kStages * stage_bytes;
    shared_bytes = table_offset + table_bytes;
    // The driver keeps 1 KiB of each block for itself.
    blocks = card.multiprocessors *
             lesser(kBlocksPerMultiprocessor, int(card.shared_bytes / (shared_bytes + kKiB)));
  }
};

}  // namespace

size_t gemv_image_bytes(int width) { return Image::bytes(width); }

bool gemv_fits(int width) {
  constexpr int kFewestWarps = 4;
  const size_t stages = kFewestWarps * kStages * (kMaxChunkBytes + kStagePadding);
  return Image::bytes(width) + width / 8 + 16 + stages <= kSharedLimit;
}

bool gemv_wants_image(const InputView& input) { return input.up && input.width > kChunk; }

void launch_gate_for_gemv(Stream& stream, const InputView& input, uint8_t* image) {
  stream.launch(gate_kernel, {dim3(ceil_div(input.width / 16, kWarp)), kWarp}, {input, image});
}

void launch_gemv(Stream& stream, const Card& card, const InputView& input, const uint8_t* image,
                 std::span<const Product> products) {
  const auto bytes_of = [&](const Product& product) {
    return block_shape(product.type).bytes_for(input.width) * product.rows;
  };
  size_t total_bytes = 0;
  for (const Product& product : products) total_bytes += bytes_of(product);
  const BlockSizes sizes(card, input, products);
  int blocks_left = sizes.blocks;  // shared out by bytes
  const ProductList list = list_products(products, [&](const Product& product) {
    const int fair = int((blocks_left * bytes_of(product) + total_bytes / 2) / total_bytes);
    const int fewest_rows = sizes.bundles ? 8 << bundle_doublings(input.width, product.rows) : 2;
    const int blocks = greater(1, lesser(fair, ceil_div(product.rows, fewest_rows)));
    blocks_left = greater(0, blocks_left - blocks);
    total_bytes -= bytes_of(product);
    return blocks;
  });
  stream.launch(
      kGemvKernels[sizes.kernel()], {dim3(list.blocks()), sizes.warps * kWarp, sizes.shared_bytes},
      {list, {input, gemv_wants_image(input) ? image : nullptr, sizes.stage_bytes, sizes.table_offset}});
}

void launch_gemv_batch(Stream& stream, const Card& card, const InputView& input, int weight_rows,
                       std::span<const RowProduct> products) {
  const BlockSizes sizes(card, input, products);
  for (size_t first = 0; first < products.size(); first += kBatch) {
    const int count = int(lesser(kBatch, products.size() - first));
    BatchArguments arguments{{}, {input, nullptr, sizes.stage_bytes, sizes.table_offset}, weight_rows};
    std::copy_n(&products[first], count, arguments.products);
    const int blocks = greater(1, lesser(sizes.blocks / count, ceil_div(weight_rows, sizes.warps)));
    stream.launch(sizes.basic ? batch_kernel<FormatSet::kBasic> : batch_kernel<FormatSet::kAll>,
                  {dim3(blocks, count), sizes.warps * kWarp, sizes.shared_bytes}, arguments);
  }
}

void launch_picked_gemv(Stream& stream, const Card& card, const InputView& input,
                        const ExpertProducts& products, const PickedExperts& picked, int places,
                        int later_row_bytes) {
  const BlockSizes sizes(card, input, products.formats());
  const int block_rows = sizes.warps << (sizes.bundles ? bundle_doublings(input.width, products.outputs) : 0);
  const int blocks =
      greater(1, lesser(sizes.blocks / (places * products.parts), ceil_div(products.outputs, block_rows)));
  stream.launch(kPickedKernels[sizes.kernel()],
                {dim3(blocks, places, products.parts), sizes.warps * kWarp, sizes.shared_bytes},
                {{input, nullptr, sizes.stage_bytes, sizes.table_offset}, products, picked, later_row_bytes});
}

void load_gemv_kernels() {
  for (const auto kernel : kPickedKernels) load_kernel(kernel);
  for (const auto kernel : kGemvKernels) load_kernel(kernel);
  load_kernel(gate_kernel);
  load_kernel(batch_kernel<FormatSet::kBasic>);
  load_kernel(batch_kernel<FormatSet::kAll>);
}

}  // namespace ntx::cuda
