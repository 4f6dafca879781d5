// Many experts, each times the rows that chose it, on tensor cores.
//
// An expert's places are cut into tiles, and a launch takes tiles of about one size from any experts. A block
// gathers its tokens' activations from wherever they lie, so they are prepared once for all
// experts.
#include <algorithm>
#include <array>

#include "cuda/expert_kernels.h"
#include "cuda/gemm_bytes.cuh"

namespace ntx::cuda {
namespace {

using namespace gemm;

constexpr int kMostTiles = 80;  // that a kernel's arguments have room for
constexpr std::array kTileOctets{4, 8, kMaxOctets};

struct Tile {
  const uint8_t* weights[ExpertProducts::kMostParts];
  const float* biases[ExpertProducts::kMostParts];
  float scales[ExpertProducts::kMostParts];
  RowRange places;
};

struct Token {
  uint32_t offset;  // of its first fragment
  float scale;
};

// Shared memory: two steps of fragments, the warps' stages, a codebook, then the tokens.
struct SharedLayout {
  int warp_stage_bytes = 0, table_offset, tokens_offset, size;

  SharedLayout() = default;
  SharedLayout(const ExpertProducts& products, bool bytes, int octets) {
    for (int i = 0; i < products.parts; ++i)
      warp_stage_bytes = greater(warp_stage_bytes, gemm::warp_stage_bytes(products.types[i]));
    table_offset =
        2 * octets * (bytes ? Bytes::kOctetBytes : Halves::kOctetBytes) + kWarps * warp_stage_bytes;
    tokens_offset = table_offset + round_up(shared_table_bytes(products.formats()), 16);
    size = tokens_offset + octets * kOctet * int(sizeof(Token));
  }
};

struct Arguments {
  GroupedInput input;
  ExpertProducts products;
  SharedLayout shared;
  Tile tiles[kMostTiles];
};
static_assert(sizeof(Arguments) <= 4096);

// The grid is (row tiles, parts, tiles of places).
template <class Arithmetic, FormatSet Set, int Octets>
__global__ void __launch_bounds__(kThreads, blocks_per_multiprocessor(Octets))
    grouped_kernel(const __grid_constant__ Arguments arguments) {
  let_next_kernel_start();
  constexpr int kOctetBytes = Arithmetic::kOctetBytes, kStepBytes = Octets * kOctetBytes;
  const GroupedInput& input = arguments.input;
  const Tile& tile = arguments.tiles[blockIdx.z];
  const WeightType type = arguments.products.types[blockIdx.y];
  const int steps = ceil_div(input.width, kDepth), outputs = arguments.products.outputs;
  const auto own_row = [](int thread) { return thread / kWarp * kWarpRows + thread % kWarp / 4; };

  WeightRows<4> rows{
      nullptr, {}, input.width, 2 * kStepBytes + warp_index() * arguments.shared.warp_stage_bytes};
  {
    const BlockShape shape = block_shape<Set>(type);
    const int row_bytes = input.width / shape.weights * shape.bytes, skipped = blockIdx.x * kBlockRows;
    rows.tile = tile.weights[blockIdx.y] + size_t(skipped) * row_bytes;
    NTX_UNROLL for (int i = 0; i < 4; ++i) {
      rows.offsets[i] = lesser(own_row(threadIdx.x) + 8 * i, outputs - 1 - skipped) * row_bytes;
    }
  }
  with_format<Set>(type, [&]<class F>(F) {
    rows.fetch<F>(0, lane_index());
    start_table_copy<F>(arguments.shared.table_offset);
  });

  await_inputs();
  const auto tokens = [&] {
    return reinterpret_cast<Token*>(shared_memory() + arguments.shared.tokens_offset);
  };
  static_assert(Octets * kOctet <= kThreads);
  if (threadIdx.x < Octets * kOctet) {
    // Those past the tile's end repeat its last.
    const int place = tile.places.first + lesser(int(threadIdx.x), tile.places.count - 1);
    const int row = input.rows ? input.rows[place] : place - input.first_place;
    tokens()[threadIdx.x] = {uint32_t(fragment_index(row / kOctet, 0, steps) * kOctetBytes +
                                      row % kOctet * Arithmetic::kTokenBytes),
                             input.prepared.scales[row] * tile.scales[blockIdx.y]};
  }
  __syncthreads();
  const auto fetch_fragments = [&](int plain_step) {
    const unsigned step = opaque(plain_step), thread = opaque(threadIdx.x);
    if (!copies_fragments<Arithmetic>(thread)) return;
    const uint8_t* from = input.prepared.fragments + step * kMaxOctets * kOctetBytes;
    NTX_UNROLL for (int octet = 0; octet < Octets; ++octet) {
      copy_async(
          shared_memory() + step % 2 * kStepBytes + octet * kOctetBytes + 16 * thread,
          from + Arithmetic::source(thread, tokens()[octet * kOctet + Arithmetic::token_of(thread)].offset),
          true);
    }
  };
  fetch_fragments(0);
  commit_copies();

  Sums<Octets> sums = {};
  multiply_steps<Arithmetic, Set, Octets, std::is_same_v<Arithmetic, Bytes>>(
      type, rows, 0, steps, steps, arguments.shared.table_offset, sums, fetch_fragments);

  // Looked up again, so that they take no registers during the loop.
  const unsigned part = opaque(blockIdx.y), thread = opaque(threadIdx.x);
  const Tile& own = arguments.tiles[opaque(blockIdx.z)];
  const int row = opaque(blockIdx.x) * kBlockRows + own_row(thread);
  float biases[4];
  NTX_UNROLL for (int i = 0; i < 4; ++i) {
    biases[i] = own.biases[part] ? own.biases[part][lesser(row + 8 * i, outputs - 1)] : 0;
  }
  NTX_UNROLL for (int octet = 0; octet < Octets; ++octet) {
    NTX_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const int token = octet * kOctet + thread % 4 * 2 + odd;
      if (token >= own.places.count) return;
      float* out = arguments.products.outs[part] + size_t(own.places.first + token) * outputs + row;
      const float scale = tokens()[token].scale;
      NTX_UNROLL for (int i = 0; i < 4; ++i) {
        if (row + 8 * i < outputs) out[8 * i] = fmaf(sums[octet][i / 2][i % 2 * 2 + odd], scale, biases[i]);
      }
    }
  }
}

template <FormatSet Set>
constexpr std::array kKernels{
    grouped_kernel<Halves, Set, kTileOctets[0]>, grouped_kernel<Halves, Set, kTileOctets[1]>,
    grouped_kernel<Halves, Set, kTileOctets[2]>, grouped_kernel<Bytes, Set, Bytes::kOctets>};
constexpr size_t kBytesSize = 1;  // its only one
static_assert(kTileOctets[kBytesSize] == Bytes::kOctets);

void launch_tiles(Stream& stream, const GroupedInput& input, const ExpertProducts& products, size_t size,
                  std::span<const Tile> tiles) {
  const bool basic = set_of(products.types[0]) == FormatSet::kBasic;
  const auto kernel =
      (basic ? kKernels<FormatSet::kBasic>
             : kKernels<FormatSet::kExtended>)[input.prepared.bytes ? kTileOctets.size() : size];
  Arguments arguments{input, products, SharedLayout(products, input.prepared.bytes, kTileOctets[size]), {}};
  // In launches of one length, since a short last one would leave most of the card idle.
  for (size_t launches = ceil_div(tiles.size(), size_t(kMostTiles)); launches > 0; --launches) {
    const size_t count = ceil_div(tiles.size(), launches);
    std::copy_n(tiles.begin(), count, arguments.tiles);
    const dim3 grid(ceil_div(products.outputs, kBlockRows), products.parts, unsigned(count));
    stream.launch(kernel, {grid, kThreads, size_t(arguments.shared.size)}, arguments);
    tiles = tiles.subspan(count);
  }
}

}  // namespace

void launch_grouped_gemm(Stream& stream, const GroupedInput& input, const ExpertProducts& products,
                         std::span<const ExpertJob> jobs) {
  if (products.mixes_sets()) {
    for (int i = 0; i < products.parts; ++i) launch_grouped_gemm(stream, input, products.only(i), jobs);
    return;
  }
  const bool bytes = input.prepared.bytes;
  size_t largest = bytes ? kBytesSize : kTileOctets.size() - 1;
  while (size_t(SharedLayout(products, bytes, kTileOctets[largest]).size) > kSharedLimit)
    --largest;  // F32 weights

  std::vector<Tile> by_size[kTileOctets.size()];
  for (const ExpertJob& job : jobs) {
    Tile tile{};
    for (int i = 0; i < products.parts; ++i) {
      const int part = products.first_part + i;
      tile.weights[i] = job.weights[part], tile.biases[i] = job.biases[part],
      tile.scales[i] = job.scales[part];
    }
    for (int done = 0; done < job.places.count; done += tile.places.count) {
      tile.places = {job.places.first + done, lesser(job.places.count - done, kTileOctets[largest] * kOctet)};
      const auto size = std::ranges::lower_bound(kTileOctets, ceil_div(tile.places.count, kOctet));
      by_size[bytes ? kBytesSize : size - kTileOctets.begin()].push_back(tile);
    }
  }
  for (size_t size = 0; size <= largest; ++size) launch_tiles(stream, input, products, size, by_size[size]);
}

int gemm_rows_within(size_t fragment_bytes, int width) {
  constexpr int kTileRows = kMaxOctets * kOctet;
  return int(fragment_bytes / gemm_fragment_bytes(kTileRows, width)) * kTileRows;
}

void load_grouped_gemm_kernels() {
  for (const auto kernel : kKernels<FormatSet::kBasic>) load_kernel(kernel);
  for (const auto kernel : kKernels<FormatSet::kExtended>) load_kernel(kernel);
}

}  // namespace ntx::cuda
