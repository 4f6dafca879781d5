// AVX-512's dot products for a few rows of Q4_K, which most bytes of most files are.
//
// A server core has too few vector ports to keep up with its memory in the general way. Here a lane has half
// a group, which it takes in four steps, so a block needs only one conversion to floats. The activations are
// reordered to match, and the upper nibbles stay where they are, 16 times too large.
#pragma once

#include <cstring>

#include "cpu/simd_folding.h"
#include "cpu/simd_span.h"

namespace ntx::cpu {
namespace {

#ifdef __AVX512VNNI__

// One token's activations for a block.
struct LaneSpan {
  int8_t quants[4][kLanes][4];  // [step][half * 8 + group]
  float terms[kLanes];          // what the groups' scales are multiplied by, then their minimums
};

// They are [span][token].
inline void write_lane_spans(const Activations& input, LaneSpan* to) {
  for (int first = 0; first < input.stride; first += kSpan) {
    for (int token = 0; token < input.rows; ++token, ++to) {
      for (int group = 0; group < 8; ++group) {
        const size_t at = size_t(token) * input.stride + first + group * kGroup;
        NTX_UNROLL for (int word = 0; word < 8; ++word)
            memcpy(to->quants[word % 4][word / 4 * 8 + group], input.quants + at + 4 * word, 4);
        to->terms[group] = input.scales[at / kGroup] * (group % 2 && !kExact ? 1.0f / 16 : 1);
        to->terms[8 + group] = -input.sums_32[at / kGroup];
      }
    }
  }
}

// As dot_row.
template <int Tokens>
NTX_INLINE void dot_lane_row(const uint8_t* row, const uint8_t* soon, const LaneSpan* input, int spans,
                             float (&out)[Tokens]) {
  using F = format::Q4_K;
  const Ints first_words = _mm512_setr_epi32(0, 0, 8, 8, 16, 16, 24, 24, 4, 4, 12, 12, 20, 20, 28, 28);
  const Ints nibbles = _mm512_set1_epi64(int64_t(0xf0f0f0f00f0f0f0f));
  Floats sums[Tokens] = {}, offset_sums[Tokens] = {};
  __m256 exact_sums[Tokens] = {};
  for (int index = 0; index < spans; ++index, row += F::kBytes, input += Tokens) {
    prefetch_span<F>(soon + index * F::kBytes);
    const auto eight = [&](auto four) { return int64_t(uint64_t(four(row, 1)) << 32 | four(row, 0)); };
    const __m128 units = _mm_cvtph_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(row + F::kD)));
    const Floats factors =
        _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_set_epi64x(eight(F::mins), eight(F::scales)))) *
        spread<8>(_mm256_castps128_ps256(units), 0);
    const Ints front = load_ints(row + 16), back = load_ints(row + 80);
    Ints dots[Tokens] = {};
    NTX_UNROLL for (int step = 0; step < 4; ++step) {
      const Ints words = _mm512_add_epi32(first_words, _mm512_set1_epi32(step));
      const Ints quants = _mm512_permutex2var_epi32(front, words, back) & nibbles;
      NTX_UNROLL for (int token = 0; token < Tokens; ++token) dots[token] =
          _mm512_dpbusd_epi32(dots[token], quants, load_ints(input[token].quants[step]));
    }
    NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
      const float* terms = input[token].terms;
      if constexpr (kExact) {
        const __m256i whole = _mm256_srav_epi32(
            _mm256_add_epi32(_mm512_castsi512_si256(dots[token]), _mm512_extracti64x4_epi64(dots[token], 1)),
            _mm256_set1_epi64x(int64_t(4) << 32));
        __m256& sum = exact_sums[token];
        sum = _mm256_fmadd_ps(_mm512_extractf32x8_ps(factors, 1), _mm256_load_ps(terms + 8), sum);
        sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(whole),
                              _mm256_load_ps(terms) * _mm512_castps512_ps256(factors), sum);
      } else {
        const Floats scaled = factors * load(terms);
        offset_sums[token] += scaled;
        sums[token] =
            fused(_mm512_cvtepi32_ps(dots[token]), _mm512_shuffle_f32x4(scaled, scaled, 0x44), sums[token]);
      }
    }
  }
  NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
    out[token] = kExact ? sum_in_order(exact_sums[token])
                        : sum_lanes(_mm512_mask_add_ps(sums[token], 0xff00, sums[token], offset_sums[token]));
  }
}

#endif

}  // namespace
}  // namespace ntx::cpu
