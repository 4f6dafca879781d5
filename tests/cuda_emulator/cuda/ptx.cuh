// Stands in for csrc/cuda/ptx.cuh. Fragment layouts follow the PTX manual.
#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <thread>

#include "base/half.h"

namespace ntx::cuda {

using emulator::commit_copies;
using emulator::shared_memory;

inline unsigned opaque(unsigned value) { return value; }
inline void let_next_kernel_start() {}
inline void await_inputs() {}

inline void copy_async(void* shared, const void* global, bool valid = true) {
  emulator::start_copy(shared, global, valid);
}

inline void copy_async_if(bool wanted, void* shared, const void* global) {
  if (wanted) copy_async(shared, global);
}

inline void copy_line_async_if(bool wanted, void* shared, const void* global) {
  copy_async_if(wanted, shared, global);
}

inline void prefetch(const void*) {}

template <int Pending>
void await_copies() {
  emulator::await_copies(Pending);
}

inline int dot4(uint32_t quants, uint32_t activations, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += uint8_t(quants >> shift) * int8_t(activations >> shift);
  return sum;
}

inline float low_half(uint32_t pair) { return half_to_float(uint16_t(pair)); }
inline float high_half(uint32_t pair) { return half_to_float(uint16_t(pair >> 16)); }

inline uint32_t pack_halves(float low, float high) {
  return float_to_half(low) | uint32_t(float_to_half(high)) << 16;
}

inline uint32_t subtract_halves(uint32_t a, uint32_t b) {
  return pack_halves(low_half(a) - low_half(b), high_half(a) - high_half(b));
}

inline uint32_t fused_halves(uint32_t a, uint32_t b, uint32_t c) {
  return pack_halves(low_half(a) * low_half(b) + low_half(c), high_half(a) * high_half(b) + high_half(c));
}

inline void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  struct Operands {
    uint32_t a[4], b[2];
  };
  const auto offers = emulator::exchange(Operands{{a0, a1, a2, a3}, {b0, b1}});
  const int lane = threadIdx.x % 32;
  for (int quad_lane = 0; quad_lane < 4; ++quad_lane) {
    const Operands row = offers(lane / 4 * 4 + quad_lane);
    for (int i = 0; i < 4; ++i) {
      const Operands column = offers((lane % 4 * 2 + i % 2) * 4 + quad_lane);
      for (int half = 0; half < 2; ++half) {
        const uint32_t a = row.a[2 * half + i / 2], b = column.b[half];
        c[i] += low_half(a) * low_half(b) + high_half(a) * high_half(b);
      }
    }
  }
}

inline void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) { mma(c, a0, a1, 0, 0, b, 0); }

template <int Start = 0>
void mma_bytes(int (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  struct Operands {
    uint32_t a[4], b[2];
  };
  const auto offers = emulator::exchange(Operands{{a0, a1, a2, a3}, {b0, b1}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    c[i] = Start;
    for (int quad_lane = 0; quad_lane < 4; ++quad_lane) {
      const Operands row = offers(lane / 4 * 4 + quad_lane),
                     column = offers((lane % 4 * 2 + i % 2) * 4 + quad_lane);
      c[i] = dot4(row.a[i / 2], column.b[0], dot4(row.a[2 + i / 2], column.b[1], c[i]));
    }
  }
}

template <int Start = 0>
void mma_bytes(int (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  mma_bytes<Start>(c, a0, a1, 0, 0, b, 0);
}

template <bool Transposed>
uint4 load_matrices(const void* row) {
  const auto rows = emulator::exchange(*static_cast<const uint4*>(row));
  const int lane = threadIdx.x % 32;
  const auto element = [&](int matrix, int which) -> uint32_t {
    const int across = lane % 4 * 2 + which, down = lane / 4;
    uint16_t halves[8];
    const uint4 line = rows(8 * matrix + (Transposed ? across : down));
    std::memcpy(halves, &line, sizeof line);
    return halves[Transposed ? down : across];
  };
  const auto pair = [&](int matrix) { return element(matrix, 0) | element(matrix, 1) << 16; };
  return {pair(0), pair(1), pair(2), pair(3)};
}

inline float power_of_two(float exponent) { return exp2f(exponent); }

inline uint64_t nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

inline uint32_t load_from_host(const uint32_t* flag) {
  std::this_thread::yield();
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

inline void store_for_host(uint32_t* flag, uint32_t value) {
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

}  // namespace ntx::cuda
