// Quants in the layout of an integer MMA's operand.
#pragma once

#include "cuda/block.cuh"
#include "quant/group.h"

namespace ntx::cuda {

constexpr int kQuad = 4;  // adjacent lanes, which hold one row of an MMA operand between them

// A group's bytes, shared by a quad: each lane has one word of each half, and the other six stay unused.
struct QuadBytes : WordBytes {
  __device__ __forceinline__ QuadBytes(const WordBytes& words) : WordBytes(words) {}

  template <int Align>
  static __device__ __forceinline__ uint32_t own_word(const uint8_t* half, unsigned shift = 0) {
    const uint8_t* from = half + threadIdx.x % kQuad * 4;
    // For a single word, two narrow loads cost less than finding the aligned words around it.
    if constexpr (Align == 2) return pick_bytes(load_u16(from), load_u16(from + 2), 0x5410) >> shift;
    return load_words<1, Align>(from, shift).at[0];
  }
  template <int Align>
  static __device__ __forceinline__ WordBytes load(const uint8_t* from, unsigned shift = 0) {
    return {{own_word<Align>(from, shift), own_word<Align>(from + 16, shift)}};
  }
  template <int Align>
  static __device__ __forceinline__ WordBytes nibbles(const uint8_t* from) {
    const uint32_t word = own_word<Align>(from);
    return {{word & 0x0f0f0f0fu, word >> 4 & 0x0f0f0f0fu}};
  }
  template <int Align>
  static __device__ __forceinline__ WordBytes levels_by_eight(const uint8_t* from, Levels levels) {
    const auto own = [&](int half) {
      return load_words<1, Align>(from + 8 * half + threadIdx.x % 2 * 4, threadIdx.x % kQuad / 2 * 4).at[0];
    };
    // The nibbles of both halves in one word, which then takes two look-ups.
    const uint32_t both = (own(0) & 0x0f0f0f0fu) | (own(1) << 4 & 0xf0f0f0f0u);
    const uint32_t front = pick_levels(levels, both), back = pick_levels(levels, both >> 16);
    return {{pick_bytes(front, back, 0x6420), pick_bytes(front, back, 0x7531)}};
  }
  template <int>
  static __device__ __forceinline__ WordBytes bit_pairs(const uint8_t* from) {
    const uint8_t* own = from + threadIdx.x % kQuad;
    return {{spread_bit_pairs(own[0]), spread_bit_pairs(own[kQuad])}};
  }
  static __device__ __forceinline__ WordBytes fifth_bits(uint32_t bits) {
    const WordBytes words = WordBytes::fifth_bits(bits >> threadIdx.x % kQuad * 4);
    return {{words.at[0], words.at[4]}};
  }
};

}  // namespace ntx::cuda
