#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

// Forced inlining also keeps copies compiled for different CPUs from being merged by the linker.
#ifdef __CUDACC__
#define NTX_INLINE __host__ __device__ __forceinline__
#define NTX_UNROLL _Pragma("unroll")
#else
#define NTX_INLINE inline __attribute__((always_inline))
#define NTX_UNROLL _Pragma("GCC unroll 32")
#endif

namespace ntx {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;
constexpr size_t kGiB = 1024 * kMiB;

template <class T, class U>
NTX_INLINE constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
NTX_INLINE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

template <class T>
NTX_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NTX_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// So many are set: none for a negative count, and all for a large one.
NTX_INLINE constexpr uint32_t lowest_bits(int count) {
  return count >= 32 ? ~0u : (1u << greater(count, 0)) - 1;
}

NTX_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-x));  // an exact division is a call, which holds up the loads behind it
#else
  return 1 / (1 + expf(-x));
#endif
}
// By comparing, which keeps NaN.
NTX_INLINE float squared_relu(float x) { return x < 0 ? 0 : x * x; }
NTX_INLINE float silu(float x) { return x * sigmoid(x); }
NTX_INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

}  // namespace ntx
