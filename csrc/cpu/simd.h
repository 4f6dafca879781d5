// The vector operations that cpu/simd_*.h are written in, for the instruction set being compiled.
// Everything has internal linkage, since each set is compiled into the same library.
#pragma once

#include <immintrin.h>

#include <initializer_list>

#include "quant/words.h"

namespace ntx::cpu {
namespace {

// Whether these are the kernels whose results do not depend on how many rows they are given.
constexpr bool kExact = NTX_EXACT_KERNELS;

// Of four words of four bytes.
NTX_INLINE __m128i transposing_shuffle() {
  return _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
}

// The twin of WordBytes.
struct VectorBytes {
  using Odd = unsigned;
  __m256i bytes;

  template <int>
  static NTX_INLINE VectorBytes load(const uint8_t* from, unsigned shift = 0) {
    return {_mm256_srli_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)), shift)};
  }
  template <int>
  static NTX_INLINE VectorBytes nibbles(const uint8_t* from) {
    const __m256i twice =
        _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    return {_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)) & _mm256_set1_epi8(0xf)};
  }
  template <int>
  static NTX_INLINE VectorBytes levels_by_eight(const uint8_t* from, Levels levels) {
    const __m256i twice =
        _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    const __m256i eights = _mm256_castpd_si256(_mm256_permute_pd(_mm256_castsi256_pd(twice), 0b1100));
    return VectorBytes{_mm256_srlv_epi64(eights, _mm256_setr_epi64x(0, 4, 0, 4)) & _mm256_set1_epi8(0xf)}
        .look_up(levels);
  }
  template <int>
  static NTX_INLINE VectorBytes bit_pairs(const uint8_t* from) {
    // Word i of each half gets pair i of four bytes.
    const __m256i words = _mm256_permutevar8x32_epi32(
        _mm256_castsi128_si256(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))),
        _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1));
    const __m256i pairs =
        _mm256_srlv_epi32(words, _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6)) & _mm256_set1_epi8(3);
    return {_mm256_shuffle_epi8(pairs, _mm256_broadcastsi128_si256(transposing_shuffle()))};
  }
  static NTX_INLINE VectorBytes fifth_bits(uint32_t bits) {
    constexpr long long kEach = 0x0101010101010101;
    const __m256i spread =
        _mm256_shuffle_epi8(_mm256_set1_epi32(bits), _mm256_setr_epi64x(0, kEach, 2 * kEach, 3 * kEach));
    const __m256i own_bit = _mm256_set1_epi64x(0x8040201008040201);
    return {_mm256_cmpeq_epi8(spread & own_bit, own_bit) & _mm256_set1_epi8(16)};
  }
  template <int Bits, int To = 0>
  NTX_INLINE VectorBytes field(unsigned from) const {
    const __m256i moved = To == 0 ? _mm256_srli_epi32(bytes, from) : _mm256_slli_epi32(bytes, To - from);
    return {moved & _mm256_set1_epi8(((1 << Bits) - 1) << To)};
  }
  NTX_INLINE VectorBytes operator|(const VectorBytes& other) const { return {bytes | other.bytes}; }
  NTX_INLINE VectorBytes plus_128() const { return {bytes ^ _mm256_set1_epi8(-128)}; }
  NTX_INLINE VectorBytes look_up(Levels levels) const {
    const __m128i table = _mm_setr_epi32(levels.first, levels.second, levels.third, levels.fourth);
    return {_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), bytes)};
  }
};

NTX_INLINE float sum_lanes(__m256 eight) {
  __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  four += _mm_movehl_ps(four, four);
  return four[0] + four[1];
}

NTX_INLINE float max_lanes(__m256 eight) {
  __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  four = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return greater(four[0], four[1]);
}

#ifdef __AVX512VNNI__

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr bool kSignsWholeBytes = false;  // see DotSum
using Floats = __m512;
using Ints = __m512i;

NTX_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
NTX_INLINE Floats load(const float* from) { return _mm512_loadu_ps(from); }
NTX_INLINE void store(float* to, Floats value) { _mm512_storeu_ps(to, value); }
NTX_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
NTX_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
NTX_INLINE float sum_lanes(Floats value) { return _mm512_reduce_add_ps(value); }
NTX_INLINE float max_lanes(Floats value) { return _mm512_reduce_max_ps(value); }
NTX_INLINE Floats load_halves(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
NTX_INLINE Floats load_bfloats(const void* from) {
  const Ints wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
  return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}
NTX_INLINE Floats nearest(Floats value) { return _mm512_roundscale_ps(value, _MM_FROUND_TO_NEAREST_INT); }
NTX_INLINE Floats times_power_of_two(Floats value, Floats power) { return _mm512_scalef_ps(value, power); }

NTX_INLINE Ints load_ints(const void* from) { return _mm512_loadu_si512(from); }
NTX_INLINE Ints splat_word(const int8_t* from) {
  return _mm512_set1_epi32(load_words<1, 4>(reinterpret_cast<const uint8_t*>(from)).at[0]);
}
NTX_INLINE Ints shuffle_bytes(Ints bytes, Ints which) { return _mm512_shuffle_epi8(bytes, which); }
NTX_INLINE Ints join(__m256i low, __m256i high) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

// A value for each group of a pair.
template <class T>
struct Both {
  T even, odd;
};
NTX_INLINE Both<unsigned> operator*(unsigned factor, Both<unsigned> both) {
  return {factor * both.even, factor * both.odd};
}
NTX_INLINE Both<const uint8_t*> operator+(const uint8_t* base, Both<unsigned> both) {
  return {base + both.even, base + both.odd};
}

// VectorBytes for both groups of a pair at once.
struct PairBytes {
  using Odd = Both<unsigned>;
  Ints bytes;

  template <int>
  static NTX_INLINE PairBytes load(const uint8_t* from, unsigned shift = 0) {
    return {_mm512_srli_epi32(_mm512_broadcast_i64x4(VectorBytes::load<1>(from).bytes), shift)};
  }
  // The two are adjacent in every format.
  template <int>
  static NTX_INLINE PairBytes load(Both<const uint8_t*> from, unsigned shift = 0) {
    return {_mm512_srli_epi32(load_ints(from.even), shift)};
  }
  template <int>
  static NTX_INLINE PairBytes nibbles(Both<const uint8_t*> from) {
    return {join(VectorBytes::nibbles<1>(from.even).bytes, VectorBytes::nibbles<1>(from.odd).bytes)};
  }
  template <int>
  static NTX_INLINE PairBytes levels_by_eight(Both<const uint8_t*> from, Levels levels) {
    const Ints eights =
        _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 0, 1, 1, 2, 2, 3, 3),
                                 _mm512_castsi256_si512(VectorBytes::load<1>(from.even).bytes));
    return PairBytes{_mm512_srlv_epi64(eights, _mm512_setr_epi64(0, 4, 0, 4, 0, 4, 0, 4)) &
                     _mm512_set1_epi8(0xf)}
        .look_up(levels);
  }
  template <int>
  static NTX_INLINE PairBytes bit_pairs(Both<const uint8_t*> from) {
    const Ints words = _mm512_permutexvar_epi32(
        _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3),
        _mm512_castsi128_si512(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from.even))));
    const Ints pairs = _mm512_srlv_epi32(words, _mm512_setr4_epi32(0, 2, 4, 6)) & _mm512_set1_epi8(3);
    return {shuffle_bytes(pairs, _mm512_broadcast_i32x4(transposing_shuffle()))};
  }
  template <int Bits, int To = 0>
  NTX_INLINE PairBytes field(Both<unsigned> from) const {
    const long long even = To == 0 ? from.even : To - from.even, odd = To == 0 ? from.odd : To - from.odd;
    const Ints counts = _mm512_setr_epi64(even, even, even, even, odd, odd, odd, odd);
    const Ints moved = To == 0 ? _mm512_srlv_epi64(bytes, counts) : _mm512_sllv_epi64(bytes, counts);
    return {moved & _mm512_set1_epi8(((1 << Bits) - 1) << To)};
  }
  template <int Bits>
  NTX_INLINE PairBytes field(unsigned from) const {
    return {_mm512_srli_epi32(bytes, from) & _mm512_set1_epi8((1 << Bits) - 1)};
  }
  NTX_INLINE PairBytes operator|(const PairBytes& other) const { return {bytes | other.bytes}; }
  NTX_INLINE PairBytes look_up(Levels levels) const {
    const __m128i table = _mm_setr_epi32(levels.first, levels.second, levels.third, levels.fourth);
    return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), bytes)};
  }
};

// Lane i is element first + i / Repeat of `eight`.
template <int Repeat>
NTX_INLINE Floats spread(__m256 eight, int first) {
  const auto at = [first](int lane) { return first + lane / Repeat; };
  const Ints indices = _mm512_setr_epi32(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9),
                                         at(10), at(11), at(12), at(13), at(14), at(15));
  return _mm512_permutexvar_ps(indices, _mm512_castps256_ps512(eight));
}

// In each lane, sums Steps dot products of four unsigned Bits-bit quants and four signed bytes.
template <int Bits, int Steps>
struct DotSum {
  Ints sum = _mm512_setzero_si512();
  NTX_INLINE void add(int /*step*/, Ints quants, Ints activations) {
    sum = _mm512_dpbusd_epi32(sum, quants, activations);
  }
  NTX_INLINE Floats total() const { return _mm512_cvtepi32_ps(sum); }
};

#else

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr bool kSignsWholeBytes = true;
using Floats = __m256;
using Ints = __m256i;

NTX_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
NTX_INLINE Floats load(const float* from) { return _mm256_loadu_ps(from); }
NTX_INLINE void store(float* to, Floats value) { _mm256_storeu_ps(to, value); }
NTX_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
NTX_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
NTX_INLINE Floats load_halves(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
NTX_INLINE Floats load_bfloats(const void* from) {
  const Ints wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}
NTX_INLINE Floats nearest(Floats value) { return _mm256_round_ps(value, _MM_FROUND_TO_NEAREST_INT); }
// `power` is a whole number from -127, which gives zero, to 127.
NTX_INLINE Floats times_power_of_two(Floats value, Floats power) {
  return value * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(power + splat(127)), 23));
}

NTX_INLINE Ints load_ints(const void* from) { return _mm256_loadu_si256(static_cast<const Ints*>(from)); }
NTX_INLINE Ints splat_word(const int8_t* from) {
  return _mm256_set1_epi32(load_words<1, 4>(reinterpret_cast<const uint8_t*>(from)).at[0]);
}
NTX_INLINE Ints shuffle_bytes(Ints bytes, Ints which) { return _mm256_shuffle_epi8(bytes, which); }
template <int Repeat>
NTX_INLINE Floats spread(__m256 eight, int first) {
  const auto at = [first](int lane) { return first + lane / Repeat; };
  return _mm256_permutevar8x32_ps(eight,
                                  _mm256_setr_epi32(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)));
}

template <int Bits, int Steps>
struct DotSum {
  // So many steps stay within 16 bits.
  static constexpr int kNarrowSteps = lesser(Steps, Bits <= 4 ? 8 : Bits < 8 ? 1 << (7 - Bits) : 1);
  Ints narrow, wide;

  NTX_INLINE void add(int step, Ints quants, Ints activations) {
    // Two products of a whole unsigned byte would saturate, so those come signed, and lend their sign.
    Ints sum = Bits == 8
                   ? _mm256_maddubs_epi16(_mm256_abs_epi8(quants), _mm256_sign_epi8(activations, quants))
                   : _mm256_maddubs_epi16(quants, activations);
    if (step % kNarrowSteps != 0) sum = _mm256_add_epi16(narrow, sum);
    const bool widens = (step + 1) % kNarrowSteps == 0;
    if (widens) sum = _mm256_madd_epi16(sum, _mm256_set1_epi16(1));
    if (widens && step >= kNarrowSteps) sum = _mm256_add_epi32(wide, sum);
    asm volatile("" : "+x"(sum));  // GCC would otherwise do all the products first, and spill them
    if (widens) {
      wide = sum;
    } else {
      narrow = sum;
    }
  }
  NTX_INLINE Floats total() const { return _mm256_cvtepi32_ps(wide); }
};

#endif

// e^x to within a few units in the last place. Exactly zero far below zero; NaN stays NaN.
NTX_INLINE Floats exponential(Floats x) {
  const Floats bounded = -maximum(splat(-87.0f), -maximum(splat(-87.0f), x));
  const Floats power = nearest(bounded * splat(1.44269504f));
  // ln 2 in two parts, the first so short that its product is exact.
  const Floats rest = fused(power, splat(2.12194440e-4f), fused(power, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 720);
  for (const float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fused(series, rest, splat(coefficient));
  }
  return x < splat(-80.0f) ? splat(0) : times_power_of_two(series, power);
}

}  // namespace
}  // namespace ntx::cpu
