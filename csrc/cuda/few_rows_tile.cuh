// The arithmetic of few_rows.cu: 16 rows of weights times a few tokens, over 256 terms.
//
// Quants go into integer MMAs as they are, and each group's sum is scaled afterwards. Activations have 16
// bits, whose high and low bytes take a column each, so an MMA serves a quartet of tokens.
#pragma once

#include "cuda/few_rows.h"
#include "cuda/quad_bytes.cuh"

namespace ntx::cuda::few_rows {

constexpr int kQuartet = 4, kOctet = 8;  // tokens
constexpr int kTileRows = 16;
constexpr int kStepPairs = kQuad;  // of groups; each lane of a quad works out the offsets of one
constexpr int kStepGroups = 2 * kStepPairs;
constexpr int kStep = kStepGroups * kGroup;

// All tokens' activations in one step, in the order of the lanes that take them.
struct alignas(128) ImageStep {
  static constexpr int kLaneValues = kStep / kWarp;
  static constexpr int kLargest = 127 * 256;
  static constexpr float kSumUnit = 16;  // keeps sums in the range of halves

  // A value is unit * (256 * high + low), both signed.
  uint32_t bytes[kStepPairs][kFewRows][2][kQuad][4];  // [pair][token][high, low][lane][half of a group]
  uint16_t sums[kFewRows / kOctet][kQuartet][2][kStep / 16];  // [octet][token][quartet][half of a group]
  struct alignas(8) Note {
    float unit, squares;
  } notes[kFewRows];

  // One warp stores a token's values, each lane a run of them.
  __device__ __forceinline__ void store(unsigned token, const float (&values)[kLaneValues], float squares) {
    const unsigned lane = lane_index();
    float peak = 0, sum = 0;
    NTX_UNROLL for (int i = 0; i < kLaneValues; ++i) peak = fmaxf(peak, fabsf(values[i]));
    const float unit = fmaxf(warp_max(peak) * (1.0f / kLargest), 1e-30f), inverse = __fdividef(1, unit);
    const auto round = [&](int i) {
      // Adding 1.5 * 2^23 leaves an integer in the low bits. With 128 more, its high byte is rounded too.
      constexpr float kRounder = 12582912.0f + 128;
      const float raised = fmaf(values[i], inverse, kRounder);
      sum += raised - kRounder;  // which also carries NaN to the logits, to be noticed
      return bits_as<uint32_t>(raised);
    };
    const auto round_two = [&](int i) {
      const uint32_t first = round(i);
      return pick_bytes(first, round(i + 1), 0x4051);
    };
    NTX_UNROLL for (int word = 0; word < kLaneValues / 4; ++word) {
      const uint32_t front = round_two(4 * word), back = round_two(4 * word + 2);
      const unsigned pair = lane / 8, taker = lane % 2 * 2 + word, half = lane / 2 % 4;
      bytes[pair][token][0][taker][half] = pick_bytes(front, back, 0x5410);
      bytes[pair][token][1][taker][half] = pick_bytes(front, back, 0x7632) ^ 0x80808080u;
    }
    const uint16_t half_sum = float_to_half(warp_sum<2>(sum) / kSumUnit);
    if (lane % 2 == 0) sums[token / kOctet][token % kQuartet][token / kQuartet % 2][lane / 2] = half_sum;
    squares = warp_sum(squares);
    if (lane == 0) notes[token] = {unit, squares};
  }
};

// A lane's part of an ImageStep. Columns past the last token hold anything, and reach no other column.
template <int Quartets>
struct Activations {
  uint4 pairs[Quartets][kStepPairs];
  uint2 sums[(Quartets + 1) / 2];
  ImageStep::Note notes[Quartets];

  __device__ __forceinline__ explicit Activations(const ImageStep& step) {
    const unsigned lane = lane_index();
    NTX_UNROLL for (int quartet = 0; quartet < Quartets; ++quartet) {
      NTX_UNROLL for (int pair = 0; pair < kStepPairs; ++pair) {
        pairs[quartet][pair] = reinterpret_cast<const uint4*>(step.bytes[pair])[quartet * kWarp + lane];
      }
      notes[quartet] = step.notes[quartet * kQuartet + lane % kQuad];
      if (quartet % 2 == 0) sums[quartet / 2] = reinterpret_cast<const uint2*>(step.sums[quartet / 2])[lane];
    }
  }
};

// The scales of a row's step where a block is one group or two.
//
// What a format's zero or minimum adds to a weight is an offset, which multiplies the activations' sums.
template <class F, bool = (F::kGroups == kStepGroups)>
struct Scales {
  static constexpr int kLift = 1;
  float d[kStep / F::kScaleSpan];
  uint32_t offsets[2];  // of the lane's own pair of groups, as two halves for each
  float offset_unit = 1;

  // Groups past the end of the row have no weight.
  __device__ __forceinline__ Scales(const uint8_t* row, int groups) {
    if constexpr (F::kScaleSpan == kGroup) {
      NTX_UNROLL for (int group = 0; group < kStepGroups; ++group) {
        d[group] = group < groups ? unpack_group<F>(row, group / 2, group % 2).scale[0] : 0;
      }
    }
    const int pair = threadIdx.x % kQuad;
    NTX_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const Group own = unpack_group<F>(row, pair, odd);
      const auto offset = [&](int half) {
        return F::kMinSign != 0 ? own.offset[half] : own.scale[half] * -F::kZero;
      };
      const bool inside = 2 * pair + odd < groups;
      offsets[odd] = inside ? pack_halves(offset(0), offset(1)) : 0;
      if constexpr (F::kScaleSpan < kGroup) {  // too many for each lane to work them all out
        NTX_UNROLL for (int i = 0; i < 2 * kStepPairs; ++i) {
          d[i / 2 * 4 + 2 * odd + i % 2] =
              __shfl_sync(kAllLanes, inside ? own.scale[i % 2] : 0, i / 2, kQuad);
        }
      }
    }
  }

  using Sum = float;
  __device__ __forceinline__ void add(Sum& sum, int span, int high, int low) const {
    sum = fmaf(float(256 * high + low), d[span], sum);
  }
  __device__ __forceinline__ float finish(Sum sum) const { return sum; }
};

// The same where the step is one block, whose scales are integers.
template <class F>
struct Scales<F, true> {
  // Four bits from a high nibble stay there, which spares a shift, and the other groups' scales make up for
  // it.
  static constexpr int kLift = F::kBits == 4 ? 16 : 1;
  static constexpr int kWords = kStep / F::kScaleSpan / 4;
  uint32_t words[kWords];
  float d;
  uint32_t offsets[2];
  float offset_unit;

  __device__ __forceinline__ Scales(const uint8_t* block, int)
      : d(F::kUnit * half_to_float(load_d<F>(block))) {
    const unsigned pair = threadIdx.x % kQuad, own = pair * kWords / kQuad;
    const uint32_t own_scales = F::scales(block, own);
    NTX_UNROLL for (int word = 0; word < kWords; ++word) {
      words[word] = kWords == kQuad || F::kCoded
                        ? __shfl_sync(kAllLanes, own_scales, word * kQuad / kWords, kQuad)
                        : F::scales(block, word);
    }
    uint32_t factors;
    if constexpr (F::kMinSign != 0) {
      factors = F::mins(block, own);
      offset_unit = F::kMinSign * half_to_float(load_u16(block + F::kD + 2));
    } else {
      factors = own_scales ^ 0x80808080u;
      offset_unit = -F::kZero * d;
    }
    // A byte under the exponent 0x64 is the half 1024 + byte.
    constexpr uint32_t kBase = (0x6400u + (F::kMinSign != 0 ? 0 : 128 + F::kScaleZero)) * 0x10001u;
    NTX_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const uint32_t which = kWords == kQuad ? 0x4140 + odd * 0x0202 : 0x4040 + (pair % 2 * 2 + odd) * 0x0101;
      offsets[odd] = subtract_halves(pick_bytes(factors, 0x64646464u, which), kBase);
    }
  }

  struct Sum {
    int high, low;  // together they would overflow
  };
  __device__ __forceinline__ void add(Sum& sum, int span, int high, int low) const {
    const int lift = span * F::kScaleSpan / kGroup % 2 ? 1 : kLift;
    const int scale = dot4(lift << span % 4 * 8, words[span / 4], -F::kScaleZero * lift);
    sum.high += high * scale, sum.low += low * scale;
  }
  __device__ __forceinline__ float finish(Sum sum) const {
    return fmaf(float(sum.high), 256, float(sum.low)) * (d / kLift);
  }
};

// A lane's part of one step of a weight row.
template <class F>
struct RowStep : Scales<F> {
  static_assert(F::kZero == 0 || F::kMinSign == 0);
  uint32_t quants[kStepGroups][2];

  __device__ __forceinline__ RowStep(const uint8_t* row, int groups, const uint32_t* table)
      : Scales<F>(row, groups) {
    if constexpr (F::kCoded) {
      look_up(row, table);
    } else {
      unpack(row);
    }
  }

 private:
  // Each lane of a quad works out the signs of one pair.
  __device__ __forceinline__ void look_up(const uint8_t* block, const uint32_t* table) {
    const unsigned own = threadIdx.x % kQuad;
    const uint32_t own_signs[2] = {group_signs<F>(block, 2 * own), group_signs<F>(block, 2 * own + 1)};
    NTX_UNROLL for (unsigned group = 0; group < kStepGroups; ++group) {
      const uint32_t signs = F::kSigns ? __shfl_sync(kAllLanes, own_signs[group % 2], group / 2, kQuad) : 0;
      const Words<2> two = look_up_quarter<F, ItemReader>(table, block, group, own, signs);
      quants[group][0] = two.at[0], quants[group][1] = two.at[1];
    }
  }

  __device__ __forceinline__ void unpack(const uint8_t* row) {
    NTX_UNROLL for (unsigned group = 0; group < kStepGroups; ++group) {
      const uint8_t* block = row + group / F::kGroups * F::kBytes;
      const QuadBytes words = F::template quants<QuadBytes>(block, {group / 2, group % 2});
      const int lift = group % 2 ? Scales<F>::kLift : 1;
      quants[group][0] = words.at[0] * lift, quants[group][1] = words.at[1] * lift;
    }
  }
};

// A lane has two weight rows, eight apart, and adds to their totals for one token of each quartet.
template <class F, int Quartets>
__device__ __forceinline__ void multiply_step(const RowStep<F>& upper, const RowStep<F>& lower,
                                              const Activations<Quartets>& activations,
                                              float2 (&totals)[Quartets]) {
  float shifts[(Quartets + 1) / 2][4] = {};  // [octet][row][quartet]
  NTX_UNROLL for (int octet = 0; 2 * octet < Quartets; ++octet) {
    mma(shifts[octet], upper.offsets[0], lower.offsets[0], upper.offsets[1], lower.offsets[1],
        activations.sums[octet].x, activations.sums[octet].y);
  }
  typename Scales<F>::Sum sums[Quartets][2] = {};
  NTX_UNROLL for (int span = 0; span < kStep / F::kScaleSpan; ++span) {
    const int group = span * F::kScaleSpan / kGroup;
    const uint32_t (&above)[2] = upper.quants[group], (&below)[2] = lower.quants[group];
    NTX_UNROLL for (int quartet = 0; quartet < Quartets; ++quartet) {
      const uint4& pair = activations.pairs[quartet][group / 2];
      const uint32_t halves[2] = {group % 2 ? pair.z : pair.x, group % 2 ? pair.w : pair.y};
      int dots[4];
      if constexpr (F::kScaleSpan == kGroup) {
        mma_bytes(dots, above[0], below[0], above[1], below[1], halves[0], halves[1]);
      } else {
        mma_bytes(dots, above[span % 2], below[span % 2], halves[span % 2]);
      }
      upper.add(sums[quartet][0], span, dots[0], dots[1]);
      lower.add(sums[quartet][1], span, dots[2], dots[3]);
    }
  }
  NTX_UNROLL for (int quartet = 0; quartet < Quartets; ++quartet) {
    const auto add = [&](const RowStep<F>& row, int which, float& total) {
      const float sum = fmaf(shifts[quartet / 2][2 * which + quartet % 2],
                             row.offset_unit * ImageStep::kSumUnit, row.finish(sums[quartet][which]));
      total = fmaf(sum, activations.notes[quartet].unit, total);
    };
    add(upper, 0, totals[quartet].x);
    add(lower, 1, totals[quartet].y);
  }
}

}  // namespace ntx::cuda::few_rows
