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

// One token's activations for a block. Each group has two lanes.
struct LaneSpan {
  int8_t quants[4][kLanes][4];  // by step
  float terms[kLanes];          // what the group's scale is multiplied by, and its minimum
};

// They are [span][token].
inline void write_lane_spans(const Activations& input, LaneSpan* to) {
  for (int first = 0; first < input.stride; first += kSpan) {
    for (int token = 0; token < input.rows; ++token, ++to) {
      for (int group = 0; group < 8; ++group) {
        const size_t at = size_t(token) * input.stride + first + group * kGroup;
        NTX_UNROLL for (int word = 0; word < 8; ++word)
            memcpy(to->quants[word % 4][2 * group + word / 4], input.quants + at + 4 * word, 4);
        to->terms[2 * group] = input.scales[at / kGroup] * (group % 2 && !kExact ? 1.0f / 16 : 1);
        to->terms[2 * group + 1] = -input.sums_32[at / kGroup];
      }
    }
  }
}

// The scales and minimums of a few blocks, which are unpacked together. See SixBitScales.
class LaneFactors {
 public:
  static constexpr int kBlocks = 4;

  NTX_INLINE LaneFactors(const uint8_t* blocks, int count) {
    const auto head = [&](int i) {
      return _mm_loadu_si128(
          reinterpret_cast<const __m128i*>(blocks + lesser(i, count - 1) * format::Q4_K::kBytes));
    };
    Ints heads = _mm512_inserti32x4(_mm512_castsi128_si512(head(0)), head(1), 1);
    heads = _mm512_inserti32x4(_mm512_inserti32x4(heads, head(2), 2), head(3), 3);
    const Ints low =
        _mm512_srlv_epi32(_mm512_shuffle_epi32(heads, _MM_PERM_DDCB), _mm512_setr4_epi32(0, 0, 0, 4));
    const Ints high =
        _mm512_srlv_epi32(_mm512_shuffle_epi32(heads, _MM_PERM_CBCB), _mm512_setr4_epi32(0, 0, 2, 2));
    const __m128i in_pairs = _mm_setr_epi8(0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15);
    _mm512_store_si512(bytes_, shuffle_bytes((low & _mm512_set1_epi8(0xf)) | (high & _mm512_set1_epi8(0x30)),
                                             _mm512_broadcast_i32x4(in_pairs)));
    const Ints halves = _mm512_permutexvar_epi32(_mm512_setr4_epi32(0, 4, 8, 12), heads);
    _mm256_store_pd(units_, _mm256_castps_pd(_mm256_cvtph_ps(_mm512_castsi512_si128(halves))));
    asm("" : "+m"(*this));  // from memory, they are spread without a vector port
  }

  // Each group's scale, and its minimum.
  NTX_INLINE Floats of(int block) const {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes_[block])) * Floats(_mm512_set1_pd(units_[block]));
  }

 private:
  alignas(64) __m128i bytes_[kBlocks];
  double units_[kBlocks];  // d and dmin, as two floats
};

template <int Tokens>
class LaneSums {
 public:
  NTX_INLINE void add(const uint8_t* block, Floats factors, const LaneSpan* input) {
    const Ints first_words = _mm512_setr_epi32(0, 4, 0, 4, 8, 12, 8, 12, 16, 20, 16, 20, 24, 28, 24, 28);
    const Ints nibbles = _mm512_setr4_epi32(0x0f0f0f0f, 0x0f0f0f0f, ~0x0f0f0f0f, ~0x0f0f0f0f);
    const Ints front = load_ints(block + 16), back = load_ints(block + 80);
    Ints dots[Tokens] = {};
    NTX_UNROLL for (int step = 0; step < 4; ++step) {
      const Ints words = _mm512_add_epi32(first_words, _mm512_set1_epi32(step));
      const Ints quants = _mm512_permutex2var_epi32(front, words, back) & nibbles;
      NTX_UNROLL for (int token = 0; token < Tokens; ++token) dots[token] =
          _mm512_dpbusd_epi32(dots[token], quants, load_ints(input[token].quants[step]));
    }
    NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
      const Floats terms = load(input[token].terms), scaled = factors * terms;
      Floats& sum = sums_[token];
      if constexpr (kExact) {  // in the even lanes, as multiply_panel adds them
        const Ints both = _mm512_add_epi32(dots[token], _mm512_srli_epi64(dots[token], 32));
        sum = fused(_mm512_movehdup_ps(factors), _mm512_movehdup_ps(terms), sum);
        sum = fused(_mm512_cvtepi32_ps(_mm512_srav_epi32(both, _mm512_setr4_epi32(0, 0, 4, 4))), scaled, sum);
      } else {
        offsets_[token] += scaled;
        sum = fused(_mm512_cvtepi32_ps(dots[token]), _mm512_moveldup_ps(scaled), sum);
      }
    }
  }

  NTX_INLINE float total(int token) const {
    if (kExact) return sum_in_order(__m256(_mm512_cvtepi64_epi32(Ints(sums_[token]))));
    return sum_lanes(_mm512_mask_add_ps(sums_[token], 0xaaaa, sums_[token], offsets_[token]));
  }

 private:
  Floats sums_[Tokens] = {}, offsets_[Tokens] = {};
};

// As dot_row.
template <int Tokens>
NTX_INLINE void dot_lane_row(const uint8_t* row, const uint8_t* soon, const LaneSpan* input, int spans,
                             float (&out)[Tokens]) {
  constexpr int kBytes = format::Q4_K::kBytes, kBlocks = LaneFactors::kBlocks;
  LaneSums<Tokens> sums;
  const auto add = [&](int count) __attribute__((always_inline)) {
    const LaneFactors factors(row, count);
    NTX_UNROLL for (int i = 0; i < kBlocks; ++i) {
      if (i >= count) break;
      NTX_UNROLL for (int line = round_up(i * kBytes, 64); line < (i + 1) * kBytes; line += 64)
          __builtin_prefetch(soon + line, 0, 2);
      sums.add(row + i * kBytes, factors.of(i), input + i * Tokens);
    }
  };
  for (; spans >= kBlocks;
       spans -= kBlocks, row += kBlocks * kBytes, soon += kBlocks * kBytes, input += kBlocks * Tokens)
    add(kBlocks);
  if (spans > 0) add(spans);
  NTX_UNROLL for (int token = 0; token < Tokens; ++token) out[token] = sums.total(token);
}

#endif

}  // namespace
}  // namespace ntx::cpu
