// A few tokens times quantised weights: the kernel for several streams and for short drafts.
//
// A block has a run of weight rows, and its warps share out the width in steps. A warp keeps a step's
// activations in registers while it goes down a band of tiles, which come through a private pipeline in
// shared memory. The warps' totals are added in a fixed order, so no result depends on where a run starts.
#include "cuda/few_rows.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/few_rows_tile.cuh"
#include "cuda/format_sets.h"
#include "cuda/shared_table.cuh"

namespace ntx::cuda {
namespace {

using namespace few_rows;

constexpr int kMostWarps = 8;
constexpr int kStages = 2;
constexpr int kImageWarps = 4;

// As many as its registers allow.
constexpr int warps_per_multiprocessor(int quartets) { return quartets <= 2 ? 16 : 8; }

__device__ __forceinline__ int warp_count() { return blockDim.x / kWarp; }

struct ImageArguments {
  InputView input;
  ImageStep* image;
};

// A warp takes a step of one token. What lies past the width becomes zeros.
__global__ void __launch_bounds__(kImageWarps* kWarp) image_kernel(const ImageArguments arguments) {
  let_next_kernel_start();
  const InputView& input = arguments.input;
  const int step = blockIdx.x * kImageWarps + warp_index(), steps = ceil_div(input.width, kStep);
  const int first = step * kStep + lane_index() * ImageStep::kLaneValues;
  if (input.norm && first < input.width) prefetch(input.norm + first);
  await_inputs();
  if (step >= steps) return;
  float values[ImageStep::kLaneValues] = {};
  const float squares = first < input.width ? load_inputs(input, blockIdx.y, first, values) : 0;
  arguments.image[step].store(blockIdx.y, values, squares);
}

// How one step of a tile waits in shared memory.
template <class F>
struct Stage {
  static constexpr int kRowBytes = kStep / F::kWeights * F::kBytes;
  static constexpr int kUnits = ceil_div(kRowBytes + 16 - F::kAlign, 16);  // it starts anywhere in the first
  static constexpr int kPitch = (kUnits | 1) * 16;                         // odd, against bank conflicts
  // A misaligned word is put together from two, and the last row's must not reach into a stage that is
  // filling.
  static constexpr bool kReadsOn = F::kAlign < 4 && kRowBytes + 16 - F::kAlign + 4 > kPitch;
  static constexpr int kBytes = kTileRows * kPitch + 16 * kReadsOn;
};

struct FewRowsArguments {
  ProductList list;
  const ImageStep* image;
  int tokens, width;
  bool normalized;
  float norm_epsilon;
  int band_tiles, pipeline_bytes, table_offset;
};

// Shared memory: the warps' pipelines, their sums of squares, their totals for each tile and quartet, then a
// codebook.
using Squares = float[kFewRows][kMostWarps];
using Totals = float2[kWarp];  // of one warp

// A block's weight rows.
struct Run {
  const uint4* weights;
  unsigned row_bytes, last_unit;
  int first_row, tiles;
};

// Walks a warp's bands, steps and tiles, ahead of the arithmetic.
template <class F>
struct Fetcher {
  static constexpr int kUnits = Stage<F>::kUnits, kRowsAtOnce = kWarp / kUnits;
  int band, tile;  // counted in tiles
  unsigned column;

  // What lies past the matrix repeats its last bytes.
  __device__ __forceinline__ void fetch(const Run& run, int band_tiles, int warp, uint8_t* stage) {
    if (band < run.tiles) {
      const unsigned own_row = unsigned(lane_index()) / kUnits, own = unsigned(lane_index()) % kUnits * 16;
      const unsigned start = (tile * kTileRows + own_row) * run.row_bytes + column + own;
      NTX_UNROLL for (int row = 0; row < kTileRows; row += kRowsAtOnce) {
        const unsigned unit =
            F::kAlign == 16 ? start / 16 + row * (run.row_bytes / 16) : (start + row * run.row_bytes) / 16;
        copy_async_if(own_row < unsigned(lesser(kRowsAtOnce, kTileRows - row)),
                      stage + (own_row + row) * Stage<F>::kPitch + own,
                      run.weights + lesser(unit, run.last_unit));
      }
      if (++tile >= lesser(band + band_tiles, run.tiles)) {
        column += warp_count() * Stage<F>::kRowBytes;
        if (column >= run.row_bytes) column = warp * Stage<F>::kRowBytes, band += band_tiles;
        tile = band;
      }
    }
    commit_copies();
  }
};

template <int Quartets>
__device__ __forceinline__ void write_band(const FewRowsArguments& arguments, const Product& product,
                                           int first_row, int tiles, const Squares& squares,
                                           const Totals* totals) {
  const int warps = warp_count();
  for (int item = warp_index(); item < tiles * Quartets; item += warps) {
    const int token = item % Quartets * kQuartet + lane_index() % kQuad;
    if (token >= arguments.tokens) continue;
    float sums[2] = {}, all_squares = 0;
    NTX_UNROLL for (int warp = 0; warp < kMostWarps; ++warp) {
      if (warp >= warps) continue;
      const float2 two = totals[item * warps + warp][lane_index()];
      sums[0] += two.x, sums[1] += two.y, all_squares += squares[token][warp];
    }
    const float factor =
        arguments.normalized
            ? rsqrtf(__fdividef(all_squares, float(arguments.width)) + arguments.norm_epsilon)
            : 1;
    float* out = product.out + size_t(token) * product.out_stride;
    NTX_UNROLL for (int i = 0; i < 2; ++i) {
      const int row = first_row + item / Quartets * kTileRows + lane_index() / kQuad + 8 * i;
      if (row >= product.rows) break;
      write_output(product, out + row,
                   fmaf(sums[i], factor * product.scale, product.bias ? product.bias[row] : 0));
    }
  }
}

template <class F, int Quartets>
__device__ __forceinline__ void multiply_run(const FewRowsArguments& arguments, const Product& product,
                                             const Run& run) {
  // Through a shuffle, so that the compiler knows that all lanes have the same.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0), lane = lane_index();
  const int steps = ceil_div(arguments.width, kStep), warps = warp_count();
  uint8_t* pipeline = shared_memory() + warp * arguments.pipeline_bytes;
  Squares& squares = *reinterpret_cast<Squares*>(shared_memory() + warps * arguments.pipeline_bytes);
  Totals* totals = reinterpret_cast<Totals*>(&squares + 1);

  if constexpr (F::kCoded) {
    start_table_copy<F>(arguments.table_offset);
    commit_copies();
  }
  Fetcher<F> fetcher{warp < steps ? 0 : run.tiles, 0, unsigned(warp) * Stage<F>::kRowBytes};
  for (int stage = 0; stage < kStages; ++stage) {
    fetcher.fetch(run, arguments.band_tiles, warp, pipeline + stage * Stage<F>::kBytes);
  }
  if constexpr (F::kCoded) {
    await_copies<kStages>();
    __syncthreads();
  }
  static_assert(kStages == 2);
  int stage = 0;  // in bytes
  for (int band = 0; band < run.tiles; band += arguments.band_tiles) {
    const int tiles = lesser(arguments.band_tiles, run.tiles - band);
    for (int item = 0; item < tiles * Quartets; ++item) totals[item * warps + warp][lane] = {0, 0};
    if (band == 0) await_inputs();

    float own_squares[Quartets] = {};
    for (int step = warp; step < steps; step += warps) {
      const Activations<Quartets> activations(arguments.image[step]);
      int tile = 0;
      do {
        await_copies<kStages - 1>();
        __syncwarp();
        const auto unpack = [&](unsigned row) {
          // Rows of even length that are eight apart start at the same place in a unit.
          const unsigned offset =
              (F::kAlign == 1 ? row : row % 8) * run.row_bytes + step * Stage<F>::kRowBytes;
          return RowStep<F>(pipeline + stage + row * Stage<F>::kPitch + (F::kAlign == 16 ? 0 : offset % 16),
                            arguments.width / kGroup - step * kStepGroups,
                            shared_table(arguments.table_offset));
        };
        const RowStep<F> upper = unpack(lane / kQuad), lower = unpack(lane / kQuad + 8);
        __syncwarp();
        fetcher.fetch(run, arguments.band_tiles, warp, pipeline + stage);
        stage = Stage<F>::kBytes - stage;

        float2 sums[Quartets];
        NTX_UNROLL for (int i = 0; i < Quartets; ++i) sums[i] =
            totals[(tile * Quartets + i) * warps + warp][lane];
        multiply_step(upper, lower, activations, sums);
        NTX_UNROLL for (int i = 0; i < Quartets; ++i) totals[(tile * Quartets + i) * warps + warp][lane] =
            sums[i];
      } while (++tile < tiles);
      NTX_UNROLL for (int i = 0; i < Quartets; ++i) own_squares[i] += activations.notes[i].squares;
    }
    NTX_UNROLL for (int i = 0; i < Quartets; ++i) {
      if (lane < kQuartet) squares[i * kQuartet + lane][warp] = own_squares[i];
    }
    __syncthreads();
    write_band<Quartets>(arguments, product, run.first_row + band * kTileRows, tiles, squares, totals);
    if (band + tiles < run.tiles) __syncthreads();
  }
}

template <FormatSet Set, int Quartets>
__global__ void __launch_bounds__(kMostWarps* kWarp, warps_per_multiprocessor(Quartets) / kMostWarps)
    few_rows_kernel(const __grid_constant__ FewRowsArguments arguments) {
  let_next_kernel_start();
  int index = 0, first_block = 0;
  while (int(blockIdx.x) >= arguments.list.ends[index]) first_block = arguments.list.ends[index++];
  const Product& product = arguments.list.products[index];
  const unsigned block = blockIdx.x - first_block, blocks = arguments.list.ends[index] - first_block;
  const unsigned all_tiles = ceil_div(product.rows, kTileRows);
  const unsigned fewest = all_tiles / blocks, longer = all_tiles % blocks;
  const int first_row = (block * fewest + lesser(block, longer)) * kTileRows,
            tiles = fewest + (block < longer);
  with_format<Set>(product.type, [&]<class F>(F) {
    if constexpr (F::kQuantized) {
      const unsigned row_bytes = unsigned(arguments.width) / F::kWeights * F::kBytes;
      const unsigned bytes = lesser(tiles * kTileRows, product.rows - first_row) * row_bytes;
      const uint4* weights = reinterpret_cast<const uint4*>(product.weights + size_t(first_row) * row_bytes);
      multiply_run<F, Quartets>(arguments, product, {weights, row_bytes, (bytes - 1) / 16, first_row, tiles});
    }
  });
}

template <FormatSet Set>
constexpr std::array kKernels{few_rows_kernel<Set, 1>, few_rows_kernel<Set, 2>, few_rows_kernel<Set, 4>};

int stage_bytes(const Product& product) {
  int bytes = 0;
  with_format(product.type, [&]<class F>(F) {
    if constexpr (F::kQuantized) {
      static_assert(kMostWarps * kStages * Stage<F>::kBytes + sizeof(Squares) +
                        2 * kFewRows / kQuartet * kMostWarps * sizeof(Totals) <=
                    kSharedLimit);
      bytes = Stage<F>::kBytes;
    }
  });
  return bytes;
}

// Cuts the products into at most `blocks` runs, so that the longest has as few bytes as it can.
struct Cut {
  ProductList list;
  int most_tiles = 1;  // of any run

  Cut(std::span<const Product> products, int blocks) {
    int tiles[kMaxProducts];
    std::ranges::fill(tiles, 1);
    const auto own = [&](const Product& product) -> int& { return tiles[&product - products.data()]; };
    for (;;) {
      list = list_products(products,
                           [&](const Product& each) { return ceil_div(each.rows, kTileRows * own(each)); });
      if (list.blocks() <= greater(blocks, int(products.size()))) return;
      const auto lengthened = [&](const Product& each) { return (own(each) + 1) * stage_bytes(each); };
      most_tiles = greater(most_tiles, ++own(*std::ranges::min_element(products, {}, lengthened)));
    }
  }
};

// What a block needs in shared memory, and how many such blocks share a multiprocessor.
struct BlockRoom {
  size_t fixed_bytes, tile_bytes;
  int together;

  BlockRoom(const Card& card, int warps, int quartets, int pipeline_bytes, int table_bytes)
      : fixed_bytes(warps * pipeline_bytes + sizeof(Squares) + table_bytes),
        tile_bytes(quartets * warps * sizeof(Totals)),
        // The driver keeps 1 KiB of each block for itself.
        together(lesser(warps_per_multiprocessor(quartets) / warps,
                        int(card.shared_bytes / (fixed_bytes + 2 * tile_bytes + kKiB)))) {}
};

// The warp with the most steps of tiles sets the time. Where a matrix has few tiles, smaller blocks may
// spread them better. This sets the order of a sum, so it goes by the whole matrix and a common format.
int choose_warps(const Card& card, int quartets, int total_outputs, int width) {
  constexpr int kFewerWarps = 5;
  const auto longest = [&](int warps) {
    const BlockRoom room(card, warps, quartets, kStages * Stage<format::Q6_K>::kBytes, 0);
    return ceil_div(ceil_div(total_outputs, kTileRows), room.together * card.multiprocessors) *
           ceil_div(ceil_div(width, kStep), warps);
  };
  return 8 * longest(kFewerWarps) <= 7 * longest(kMostWarps) ? kFewerWarps : kMostWarps;
}

void launch_set(FormatSet set, Stream& stream, const Card& card, const InputView& input, const uint8_t* image,
                int total_outputs, std::span<const Product> products) {
  const int quartets = std::bit_ceil(unsigned(ceil_div(input.rows, kQuartet)));
  const int warps = choose_warps(card, quartets, total_outputs, input.width);
  const int pipeline_bytes = kStages * stage_bytes(std::ranges::max(products, {}, stage_bytes));
  const int table_bytes = shared_table_bytes(products);
  const auto [fixed_bytes, tile_bytes, together] =
      BlockRoom(card, warps, quartets, pipeline_bytes, table_bytes);
  const size_t room = lesser(kSharedLimit, card.shared_bytes / together - kKiB) - fixed_bytes;
  const Cut cut(products, together * card.multiprocessors);
  const int band_tiles = ceil_div(cut.most_tiles, ceil_div(cut.most_tiles, int(room / tile_bytes)));
  const size_t shared_bytes = fixed_bytes + band_tiles * tile_bytes;
  const auto& kernels =
      set == FormatSet::kBasic ? kKernels<FormatSet::kBasic> : kKernels<FormatSet::kExtended>;
  stream.launch(
      kernels[quartets / 2], {dim3(cut.list.blocks()), warps * kWarp, shared_bytes},
      {cut.list, reinterpret_cast<const ImageStep*>(image), input.rows, input.width, input.norm != nullptr,
       input.norm_epsilon, band_tiles, pipeline_bytes, int(shared_bytes) - table_bytes});
}

}  // namespace

size_t few_rows_image_bytes(int width) { return sizeof(ImageStep) * ceil_div(width, kStep); }

void launch_image_for_few_rows(Stream& stream, const InputView& input, uint8_t* image) {
  const dim3 grid(ceil_div(input.width, kImageWarps * kStep), input.rows);
  stream.launch(image_kernel, {grid, kImageWarps * kWarp}, {input, reinterpret_cast<ImageStep*>(image)});
}

void launch_few_rows(Stream& stream, const Card& card, const InputView& input, const uint8_t* image,
                     int total_outputs, std::span<const Product> products) {
  launch_by_set(products, [&](FormatSet set, std::span<const Product> chosen) {
    launch_set(set, stream, card, input, image, total_outputs, chosen);
  });
}

void load_few_rows_kernels() {
  load_kernel(image_kernel);
  for (const auto kernel : kKernels<FormatSet::kBasic>) load_kernel(kernel);
  for (const auto kernel : kKernels<FormatSet::kExtended>) load_kernel(kernel);
}

}  // namespace ntx::cuda
