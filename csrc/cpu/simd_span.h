// The stretch of a quantised row that the kernels take at once.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "cpu/simd_codebook.h"
#include "quant/formats.h"

namespace ntx::cpu {
namespace {

// Eight groups of a row: one block, or several small ones. weight = scale * quant + offset.
template <class F>
struct Span {
  static constexpr int kBytes = kSpan / F::kWeights * F::kBytes;
  static constexpr int kParts = kGroup / F::kScaleSpan;  // scales in a group
  static constexpr bool kSigned = F::kBits == 8 && kSignsWholeBytes;
  static_assert(!kSigned || (F::kZero == 128 && F::kMinSign == 0));

  const uint8_t* blocks;
  __m256 scales[kParts], offsets[kParts];

  Span() = default;
  NTX_INLINE explicit Span(const uint8_t* from) : blocks(from) {
    NTX_UNROLL for (int part = 0; part < kParts; ++part) {
      scales[part] = block_scales(part) * F::kUnit;
      if constexpr (F::kCoded) {
        scales[part] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(__m256i(Fields<F>::scales(from, part))),
                                       2 * scales[part], scales[part]);
      } else if constexpr (F::kGroups == 8) {
        scales[part] *=
            widen(F::scales(from, 2 * part), F::scales(from, 2 * part + 1)) - float(F::kScaleZero);
      }
      offsets[part] = scales[part] * float(kSigned ? 0 : -F::kZero);
      if constexpr (F::kMinSign != 0) {
        offsets[part] = halves(F::kD + 2) * float(F::kMinSign);
        if constexpr (F::kGroups > 1)
          offsets[part] *= widen(F::mins(from, 2 * part), F::mins(from, 2 * part + 1));
      }
    }
  }

  NTX_INLINE __m256i quants(int group) const {
    const unsigned local = group % F::kGroups;
    const VectorBytes found =
        F::template quants<VectorBytes>(blocks + group / F::kGroups * F::kBytes, {local / 2, local % 2});
    return (kSigned ? found.plus_128() : found).bytes;
  }

  // As many groups as fill a register.
  NTX_INLINE Ints quants_from(int group, const CodedIfAny<F>& coded) const {
    if constexpr (F::kCoded) {
      return coded.quants_from(group);
#ifdef __AVX512VNNI__
    } else if constexpr (F::kGroups == 1) {
      return join(quants(group), quants(group + 1));
    } else {
      const unsigned pair = group % F::kGroups / 2;
      return F::template quants<PairBytes>(blocks + group / F::kGroups * F::kBytes, {pair, {0, 1}}).bytes;
#else
    } else {
      return quants(group);
#endif
    }
  }

 private:
  NTX_INLINE __m256 block_scales(int part) const {
    if constexpr (F::kPowerOfTwo) {
      const auto at = [&](int group) { return F::power(blocks + group * F::kBytes); };
      return _mm256_setr_ps(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
    } else if constexpr (F::kFloatScales) {
      const auto word = [&](int block) {
        return int(load_words<1, 4>(blocks + (2 * part + block) * F::kBytes).at[0]);
      };
      const __m128i stored = _mm_cvtepu8_epi16(_mm_insert_epi32(_mm_cvtsi32_si128(word(0)), word(1), 1));
      const __m128i is_nan = _mm_cmpeq_epi16(stored, _mm_set1_epi16(F::kNanScale));
      return _mm256_cvtph_ps(_mm_andnot_si128(is_nan, _mm_slli_epi16(stored & _mm_set1_epi16(0x7f), 7)));
    } else if constexpr (F::kCoded) {
      return _mm256_cvtph_ps(_mm_set1_epi16(short(load_d<F>(blocks))));
    } else {
      return halves(F::kD);
    }
  }
  NTX_INLINE __m256 halves(int offset) const {
    const auto at = [&](int group) {
      return short(load_u16(blocks + group / F::kGroups * F::kBytes + offset));
    };
    if constexpr (F::kGroups == 2) {
      const __m128i four = _mm_setr_epi16(at(0), at(2), at(4), at(6), 0, 0, 0, 0);
      return _mm256_cvtph_ps(_mm_unpacklo_epi16(four, four));
    }
    return _mm256_cvtph_ps(_mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)));
  }
  static NTX_INLINE __m256 widen(uint32_t low, uint32_t high) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(uint64_t(high) << 32 | low)));
  }
};

// Where span `index` of a row lies. A last, short one is padded with blocks of zeros in `spare`.
template <class F>
NTX_INLINE const uint8_t* span_blocks(const uint8_t* row, int index, int width, uint8_t* spare) {
  const uint8_t* blocks = row + index * Span<F>::kBytes;
  const int weights = width - index * kSpan;
  if (F::kWeights == kSpan || weights >= kSpan) [[likely]] {
    return blocks;
  }
  memset(spare, 0, Span<F>::kBytes);
  memcpy(spare, blocks, weights / F::kWeights * F::kBytes);
  return spare;
}

template <class F>
NTX_INLINE void prefetch_span(const uint8_t* blocks) {
  constexpr int kIntoL2 = 2;
  NTX_UNROLL for (int line = 0; line < Span<F>::kBytes; line += 64)
      __builtin_prefetch(blocks + line, 0, kIntoL2);
}

}  // namespace
}  // namespace ntx::cpu
