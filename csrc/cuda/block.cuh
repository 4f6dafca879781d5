// What the threads of a warp or a block do together.
#pragma once

#include <cuda/ptx.cuh>  // in brackets, so that the tests' emulator can stand in for it

#include "cuda/kernels.h"

namespace ntx::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

// For kernels that have nothing to do before their inputs are ready.
__device__ __forceinline__ void begin_kernel() {
  let_next_kernel_start();
  await_inputs();
}

// The whole block asks for these bytes to be brought to L2.
__device__ __forceinline__ void prefetch_all(const void* global, int bytes) {
  for (int at = 64 * threadIdx.x; at < bytes; at += 64 * blockDim.x)
    prefetch(static_cast<const uint8_t*>(global) + at);
}

// Over each run of Lanes lanes; all of them get the result.
template <int Lanes = kWarp>
__device__ __forceinline__ float warp_sum(float value) {
  NTX_UNROLL for (int step = Lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int Lanes = kWarp>
__device__ __forceinline__ float warp_max(float value) {
  NTX_UNROLL for (int step = Lanes / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// True in the block that is the last of `blocks` to get here. It then sees what the others wrote.
__device__ __forceinline__ bool arrive_last(unsigned* counter, int blocks) {
  __threadfence();
  __syncthreads();
  // The counter wraps to zero with the last arrival, ready for the next kernel.
  const bool last = threadIdx.x == 0 && atomicInc(counter, blocks - 1) == unsigned(blocks - 1);
  if (!__syncthreads_or(last)) return false;
  __threadfence();
  return true;
}

__device__ __forceinline__ float4 load_four(const float* from) {
  return *reinterpret_cast<const float4*>(from);
}
__device__ __forceinline__ float dot(float4 a, float4 b) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w)));
}

// The inputs from `first` on, gated or scaled by the norm's weights. Returns the sum of their raw squares.
// Dividing by the RMS is left to the end of the product, so that one pass over the row is enough.
template <int Count>
__device__ __forceinline__ float load_inputs(const InputView& input, int row, int first,
                                             float (&values)[Count]) {
  const size_t at = size_t(input.chosen ? input.chosen[row] : row) * input.width + first;
  const float* factors = input.up ? input.up + at : input.norm ? input.norm + first : nullptr;
  float4 raw[Count / 4], by[Count / 4];
  NTX_UNROLL for (int i = 0; i < Count / 4; ++i) {
    raw[i] = reinterpret_cast<const float4*>(input.values + at)[i];
    by[i] = factors ? reinterpret_cast<const float4*>(factors)[i] : float4{1, 1, 1, 1};
  }
  float squares = 0;
  const auto finish = [&](float value, float factor) {
    squares = fmaf(value, value, squares);
    float slope = -kLog2E;
    if (input.clamped) {
      // By comparing, since fminf drops NaN.
      value = value > kGateLimit ? kGateLimit : value;
      factor = 1 + (fabsf(factor) > kGateLimit ? copysignf(kGateLimit, factor) : factor);
      slope *= kGateSlope;
    }
    if (input.up || input.silu) value = __fdividef(value, 1 + power_of_two(fminf(value * slope, 120.0f)));
    return value * factor;
  };
  NTX_UNROLL for (int i = 0; i < Count / 4; ++i) {
    values[4 * i] = finish(raw[i].x, by[i].x);
    values[4 * i + 1] = finish(raw[i].y, by[i].y);
    values[4 * i + 2] = finish(raw[i].z, by[i].z);
    values[4 * i + 3] = finish(raw[i].w, by[i].w);
  }
  if (input.squared_relu) {
    NTX_UNROLL for (float& value : values) value = squared_relu(value);
  }
  return squares;
}

__device__ __forceinline__ float inverse_rms(float squares, int count, float epsilon) {
  return rsqrtf(squares / float(count) + epsilon);
}

// The products of one launch. Each has a run of blocks along one axis of the grid.
struct ProductList {
  Product products[kMaxProducts];
  int ends[kMaxProducts];

  struct Share {
    Product product;
    int block, blocks;
  };
  // Unrolled, because indexing a kernel's arguments would copy them to local memory.
  __device__ __forceinline__ Share find(int block) const {
    Share share{products[0], block, ends[0]};
    NTX_UNROLL for (int i = 1; i < kMaxProducts; ++i) {
      if (block >= ends[i - 1]) share = {products[i], block - ends[i - 1], ends[i] - ends[i - 1]};
    }
    return share;
  }
  int blocks() const { return ends[kMaxProducts - 1]; }
};

template <class BlocksFor>
ProductList list_products(std::span<const Product> products, BlocksFor blocks_for) {
  require(products.size() <= kMaxProducts, "too many products for one launch");
  ProductList list{};
  int end = 0;
  for (size_t i = 0; i < kMaxProducts; ++i) {
    if (i < products.size()) {
      list.products[i] = products[i];
      end += blocks_for(products[i]);
    }
    list.ends[i] = end;
  }
  return list;
}

// Adding without reading back spares the thread a round trip. Each element gets one addition, so the
// result does not depend on timing.
__device__ __forceinline__ void write_output(const Product& product, float* out, float value) {
  if (product.accumulate) {
    atomicAdd(out, value);
  } else {
    *out = value;
  }
}

}  // namespace ntx::cuda
