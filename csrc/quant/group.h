// A group of 32 weights, unpacked without vector instructions.
#pragma once

#include "quant/codebook.h"
#include "quant/formats.h"

namespace ntx {

// weight = scale * (quant - kZero) + offset, with a scale and an offset for each half of the group.
struct Group {
  WordBytes quants;
  float scale[2], offset[2];
};

// Group 2 * pair + odd of a row.
template <class F>
NTX_INLINE Group unpack_group(const uint8_t* row, unsigned pair, unsigned odd, const uint32_t* = nullptr) {
  const uint8_t* block = row + (F::kGroups == 1 ? 2 * pair + odd : pair / 4) * F::kBytes;
  const GroupIndex<WordBytes> group{pair % 4, odd};
  Group unpacked;
  unpacked.quants = F::template quants<WordBytes>(block, group);

  float d, dmin = 0;
  if constexpr (F::kPowerOfTwo) {
    d = F::power(block);
  } else {
    d = half_to_float(load_u16(block + F::kD));
  }
  if constexpr (F::kMinSign != 0) dmin = F::kMinSign * half_to_float(load_u16(block + F::kD + 2));
  NTX_UNROLL for (unsigned half = 0; half < 2; ++half) {
    unpacked.scale[half] = d;
    unpacked.offset[half] = dmin;
    if constexpr (F::kGroups > 1) {
      // A word has the scales of one pair, or of two.
      const unsigned word = F::kScaleSpan == 16 ? group.pair : group.pair / 2;
      const unsigned pair_shift = F::kScaleSpan == 16 ? 0 : group.pair % 2 * 16;
      const unsigned shift = 8 * (F::kScaleSpan == 16 ? 2 * odd + half : odd);
      unpacked.scale[half] *= float(int8_t(F::scales(block, word) >> pair_shift >> shift) - F::kScaleZero);
      if constexpr (F::kMinSign != 0)
        unpacked.offset[half] *= float(uint8_t(F::mins(block, word) >> pair_shift >> shift));
    }
  }
  return unpacked;
}

// The same where a block is one pair.
template <class F>
  requires(F::kGroups == 2)
NTX_INLINE Group unpack_group(const uint8_t* row, unsigned pair, unsigned odd, const uint32_t* = nullptr) {
  const uint8_t* block = row + pair * F::kBytes;
  const auto scale = [&](unsigned half) {
    if constexpr (F::kFloatScales) {
      return F::kUnit * half_to_float(F::scale_as_half(block, 2 * odd + half));
    } else {
      return half_to_float(load_d<F>(block));
    }
  };
  return {F::template quants<WordBytes>(block, {0, odd}), {scale(0), scale(1)}, {}};
}

// The same with a codebook. `table` is the format's word_table(), or a copy.
template <class F>
  requires(F::kCoded)
NTX_INLINE Group unpack_group(const uint8_t* row, unsigned pair, unsigned odd,
                              const uint32_t* table = word_table<F>()) {
  const uint8_t* block = row + pair / 4 * F::kBytes;
  const float d = F::kUnit * half_to_float(load_d<F>(block));
  const uint32_t scales = F::pair_scales(block, pair % 4);
  const auto scale = [&](unsigned half) {
    return d * float(int(scales >> 8 * (F::kScaleSpan == 16 ? 2 * odd + half : odd) & 0xff));
  };
  return {look_up_group<F>(table, block, pair % 4 * 2 + odd), {scale(0), scale(1)}, {}};
}

template <class F>
NTX_INLINE void dequantize_whole_group(const uint8_t* row, int index, float* out) {
  if constexpr (F::kQuantized) {
    const Group group = unpack_group<F>(row, index / 2, index % 2);
    NTX_UNROLL for (int i = 0; i < kGroup; ++i) {
      const int quant = group.quants.at[i / 4] >> (i % 4 * 8) & 0xff;
      out[i] = group.scale[i / 16] * float(quant - F::kZero) + group.offset[i / 16];
    }
  } else {
    NTX_UNROLL for (int i = 0; i < kGroup; ++i) out[i] = F::value(row + (index * kGroup + i) * F::kBytes);
  }
}

// Writes group `index` of a row as floats, leaving out what lies past `width`.
template <class F>
NTX_INLINE void dequantize_group(const uint8_t* row, int index, int width, float* row_out) {
  const int first = index * kGroup;
  if constexpr (F::kQuantized) {
    dequantize_whole_group<F>(row, index, row_out + first);
  } else {
    for (int i = first; i < lesser(first + kGroup, width); ++i) row_out[i] = F::value(row + i * F::kBytes);
  }
}

}  // namespace ntx
