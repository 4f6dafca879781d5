// Moving values across lanes: transposing, and adding up the integer products of whole groups.
#pragma once

#include "cpu/simd.h"

namespace ntx::cpu {
namespace {

// Element j of rows(i) goes to to[j][first_lane + i].
template <int Width, class Rows>
NTX_INLINE void store_transposed(float (*to)[Width], int first_lane, Rows rows) {
  __m256 pairs[8], quads[8];
  NTX_UNROLL for (int i = 0; i < 8; i += 2) {
    const __m256 even = rows(i), odd = rows(i + 1);
    pairs[i] = _mm256_unpacklo_ps(even, odd);
    pairs[i + 1] = _mm256_unpackhi_ps(even, odd);
  }
  NTX_UNROLL for (int i = 0; i < 4; ++i) {
    const int from = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  NTX_UNROLL for (int i = 0; i < 4; ++i) {
    _mm256_store_ps(to[i] + first_lane, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20));
    _mm256_store_ps(to[i + 4] + first_lane, _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31));
  }
}

// As multiply_panel adds its chains, with kExact.
NTX_INLINE float sum_in_order(__m256 chains) {
  float sum = chains[0];
  NTX_UNROLL for (int chain = 1; chain < 8; ++chain) sum += chains[chain];
  return sum;
}

#ifdef __AVX512VNNI__

NTX_INLINE __m128 sum_lanes_of_four(const Floats* four) {
  const auto fold = [](Floats a, Floats b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
  };
  const Floats quarters = fold(fold(four[0], four[1]), fold(four[2], four[3]));
  const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// Word i of each quarter becomes the sum of that quarter of four[i]. Each word starts as four products.
template <int Bits>
NTX_INLINE Ints fold_four(const Ints* four) {
  const auto fold = [](Ints a, Ints b) {
    if constexpr (Bits <= 5) return _mm512_madd_epi16(_mm512_packs_epi32(a, b), _mm512_set1_epi16(1));
    return _mm512_add_epi32(Ints(_mm512_shuffle_ps(Floats(a), Floats(b), 0x88)),
                            Ints(_mm512_shuffle_ps(Floats(a), Floats(b), 0xdd)));
  };
  return fold(fold(four[0], four[1]), fold(four[2], four[3]));
}

// The dot products of eight groups of 32, in order. With two Parts, those of their halves.
template <int Bits, int Parts>
NTX_INLINE void span_dots(const Ints (&quants)[4], const int8_t* activations, __m256i (&dots)[Parts]) {
  Ints products[4];
  NTX_UNROLL for (int i = 0; i < 4; ++i) products[i] =
      _mm512_dpbusd_epi32(Ints{}, quants[i], load_ints(activations + 64 * i));
  const Ints order = Parts == 1 ? _mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15)
                                : _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const Ints halves = _mm512_permutexvar_epi32(order, fold_four<Bits>(products));
  const __m256i low = _mm512_castsi512_si256(halves), high = _mm512_extracti64x4_epi64(halves, 1);
  dots[Parts - 1] = high;
  dots[0] = Parts == 1 ? _mm256_add_epi32(low, high) : low;
}

#else

NTX_INLINE __m128 sum_lanes_of_four(const Floats* four) {
  const Floats halves = _mm256_hadd_ps(_mm256_hadd_ps(four[0], four[1]), _mm256_hadd_ps(four[2], four[3]));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

template <int Bits>
NTX_INLINE Ints fold_four(const Ints* four) {
  const auto fold = [](Ints a, Ints b) {
    if constexpr (Bits <= 5) return _mm256_madd_epi16(_mm256_packs_epi32(a, b), _mm256_set1_epi16(1));
    return _mm256_hadd_epi32(a, b);
  };
  return fold(fold(four[0], four[1]), fold(four[2], four[3]));
}

template <int Bits, int Parts>
NTX_INLINE void span_dots(const Ints (&quants)[8], const int8_t* activations, __m256i (&dots)[Parts]) {
  Ints products[8];
  NTX_UNROLL for (int i = 0; i < 8; ++i) {
    DotSum<Bits, 1> dot;
    dot.add(0, quants[i], load_ints(activations + 32 * i));
    products[i] = dot.wide;
  }
  const Ints front = fold_four<Bits>(products), back = fold_four<Bits>(products + 4);
  if constexpr (Parts == 1) {
    dots[0] =
        _mm256_add_epi32(_mm256_blend_epi32(front, back, 0xf0), _mm256_permute2x128_si256(front, back, 0x21));
  } else {
    const Ints order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    dots[0] = _mm256_permutevar8x32_epi32(front, order), dots[1] = _mm256_permutevar8x32_epi32(back, order);
  }
}

#endif

}  // namespace
}  // namespace ntx::cpu
