#pragma once

#include "cuda/block.cuh"

namespace ntx::cuda {

// A team in the sense of core/rowwise.h. Several blocks may form one, as long as it takes no sum.
struct WholeBlock {
  static constexpr int kSharedBytes = kWarp * sizeof(float);
  static constexpr int kAtOnce = 4;  // of a thread's indices, whose loads go out together

  int own = threadIdx.x, size = blockDim.x;

  template <class Visit>
  __device__ __forceinline__ void each(int count, Visit visit) const {
    for (int i = own; i < count; i += size) visit(i);
  }

  template <class Value, class Take>
  __device__ __forceinline__ void gather(int count, Value value, Take take) const {
    if (count <= size) {
      if (own < count) take(own, value(own));
      return;
    }
    for (int first = own; first < count; first += kAtOnce * size) {
      float values[kAtOnce];
      NTX_UNROLL for (int i = 0; i < kAtOnce; ++i) values[i] =
          value(first + i * size < count ? first + i * size : first);
      NTX_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * size < count) take(first + i * size, values[i]);
      }
    }
  }

  template <class Value>
  __device__ __forceinline__ void set(float* out, int count, Value value) const {
    gather(count, value, [&](int i, float each) { out[i] = each; });
  }

  template <class Term>
  __device__ __forceinline__ float sum(int count, Term term) const {
    float total = 0;
    gather(count, term, [&](int, float each) { total += each; });
    total = warp_sum(total);
    if (blockDim.x == kWarp) return total;
    float* by_warp = reinterpret_cast<float*>(shared_memory());
    __syncthreads();
    if (lane_index() == 0) by_warp[warp_index()] = total;
    __syncthreads();
    return warp_sum(lane_index() < int(blockDim.x) / kWarp ? by_warp[lane_index()] : 0);
  }

  __device__ __forceinline__ void wait() const { __syncthreads(); }
};

}  // namespace ntx::cuda
