// Products with a small matrix for each head, on tensor cores. A block unpacks some of a head's weight rows
// into shared memory, as halves, and each warp multiplies some of them by 16 rows of the input at a time.
//
// An input goes in as the sum of two halves, since attention rounds the result once more. It needs no scale:
// it is queries, or a mean of values that were halves.
#include "cuda/by_head.h"

#include "base/half.h"
#include "cuda/block.cuh"
#include "quant/group.h"

namespace ntx::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kWarpTokens = 16, kBlockTokens = 2 * kWarps * kWarpTokens;
// Of a block's weight rows. Few spread a small matrix over the card, and many read a long pass's input less
// often. Their number changes no bit.
constexpr int kFewOctets = 2, kManyOctets = kWarps;
constexpr int kBlocksAtOnce =
    6;  // on a multiprocessor. Each further wave of small blocks waits for memory anew

struct ByHeadArguments {
  InputView input;
  ByHead by_head;
  Product product;
  size_t row_bytes;
};

// In bytes. An odd number of groups, against bank conflicts.
NTX_INLINE int row_pitch(int width) { return (width / kGroup | 1) * kGroup * 2; }

// Rows past the last repeat it.
__device__ __forceinline__ void unpack(const ByHeadArguments& arguments, int first, int rows, int room) {
  const int width = arguments.input.width, groups = width / kGroup;
  with_format(arguments.product.type, [&]<class F>(F) {
    for (int i = threadIdx.x; i < room * groups; i += kThreads) {
      const int row = i / groups, group = i % groups;
      float values[kGroup];
      dequantize_whole_group<F>(
          arguments.product.weights + (first + lesser(row, rows - 1)) * arguments.row_bytes, group, values);
      uint4* to = reinterpret_cast<uint4*>(shared_memory() + row * row_pitch(width)) + 4 * group;
      const auto pair = [&](int at) { return pack_halves(values[2 * at], values[2 * at + 1]); };
      NTX_UNROLL for (int j = 0; j < 4; ++j)
          to[j] = {pair(4 * j), pair(4 * j + 1), pair(4 * j + 2), pair(4 * j + 3)};
    }
  });
}

// The order of a sum's terms is free, so a lane takes eight adjacent ones of each group. It has two tokens,
// eight apart.
template <int Octets>
__device__ __forceinline__ void multiply(const float* const (&tokens)[2], int first_row, int width,
                                         float (&sums)[Octets][4]) {
  const uint8_t* weights =
      shared_memory() + (first_row + lane_index() / 4) * row_pitch(width) + lane_index() % 4 * 16;
#pragma unroll 4
  for (int group = 0; group < width / kGroup; ++group) {
    uint32_t pairs[2][2][4];  // the nearest halves, and what they leave
    NTX_UNROLL for (int i = 0; i < 4; ++i) {
      const float4 four =
          reinterpret_cast<const float4*>(tokens[i / 2])[8 * group + lane_index() % 4 * 2 + i % 2];
      NTX_UNROLL for (int j = 0; j < 2; ++j) {
        const float x = j ? four.z : four.x, y = j ? four.w : four.y;
        const uint32_t nearest = pairs[0][i / 2][i % 2 * 2 + j] = pack_halves(x, y);
        pairs[1][i / 2][i % 2 * 2 + j] =
            pack_halves(x - half_to_float(uint16_t(nearest)), y - half_to_float(uint16_t(nearest >> 16)));
      }
    }
    NTX_UNROLL for (int octet = 0; octet < Octets; ++octet) {
      const uint4 own =
          *reinterpret_cast<const uint4*>(weights + 8 * octet * row_pitch(width) + group * kGroup * 2);
      NTX_UNROLL for (const auto& [upper, lower] : pairs) {
        mma(sums[octet], upper[0], lower[0], upper[1], lower[1], own.x, own.y);
        mma(sums[octet], upper[2], lower[2], upper[3], lower[3], own.z, own.w);
      }
    }
  }
}

// The grid is (runs of a head's weight rows, heads, runs of input rows). A warp has so many octets of
// weight rows, and so many warps share the same input rows.
template <int Octets, int SideBySide>
__global__ void __launch_bounds__(kThreads)
    by_head_kernel(const __grid_constant__ ByHeadArguments arguments) {
  constexpr int kRows = 8 * Octets * SideBySide;
  let_next_kernel_start();
  const auto& [input, by_head, product, row_bytes] = arguments;
  const int head = product.first_row / by_head.rows + blockIdx.y;
  const int start = head * by_head.rows + blockIdx.x * kRows, first = greater(start, product.first_row);
  const int rows =
      lesser(start + kRows, lesser((head + 1) * by_head.rows, product.first_row + product.rows)) - first;
  if (rows <= 0) return await_inputs();
  unpack(arguments, first - product.first_row, rows, kRows);
  __syncthreads();
  await_inputs();

  const int end = lesser(input.rows, int(blockIdx.z + 1) * kBlockTokens);
  const int first_own = warp_index() % SideBySide * 8 * Octets;
  float* out = product.out + product.column(by_head, first);
  for (int run = blockIdx.z * kBlockTokens + warp_index() / SideBySide * kWarpTokens; run < end;
       run += kWarps / SideBySide * kWarpTokens) {
    const int token = run + lane_index() / 4;
    const auto values = [&](int own) {
      return input.values + size_t(lesser(own, end - 1)) * by_head.input_stride + head * by_head.input_step;
    };
    float sums[Octets][4] = {};
    multiply<Octets>({values(token), values(token + 8)}, first_own, input.width, sums);
    NTX_UNROLL for (int i = 0; i < 4 * Octets; ++i) {
      const int own = token + i / 2 % 2 * 8, row = first_own + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      if (own < end && row < rows)
        out[size_t(own) * product.out_stride + row] = sums[i / 4][i % 4] * product.scale;
    }
  }
}

}  // namespace

void launch_by_head(Stream& stream, const Card& card, const InputView& input, const ByHead& by_head,
                    const Product& product) {
  require((by_head.input_stride | by_head.input_step) % 4 == 0, "heads' inputs are aligned");
  const int heads =
      (product.first_row + product.rows - 1) / by_head.rows - product.first_row / by_head.rows + 1;
  const bool is_long = input.rows > 2 * kWarpTokens;
  const bool is_large = heads * ceil_div(by_head.rows, 8 * kFewOctets) > kBlocksAtOnce * card.multiprocessors;
  const int rows = 8 * (is_long || is_large ? kManyOctets : kFewOctets);
  const dim3 grid(ceil_div(by_head.rows, rows), heads, ceil_div(input.rows, kBlockTokens));
  stream.launch(is_long    ? by_head_kernel<kManyOctets, 1>
                : is_large ? by_head_kernel<1, kManyOctets>
                           : by_head_kernel<1, kFewOctets>,
                {grid, kThreads, size_t(rows * row_pitch(input.width))},
                {input, by_head, product, block_shape(product.type).bytes_for(input.width)});
}

void load_by_head_kernels() {
  load_kernel(by_head_kernel<1, kFewOctets>);
  load_kernel(by_head_kernel<1, kManyOctets>);
  load_kernel(by_head_kernel<kManyOctets, 1>);
}

}  // namespace ntx::cuda
