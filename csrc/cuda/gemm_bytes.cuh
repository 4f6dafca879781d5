// The GEMM's arithmetic on integer tensor cores, which a GeForce runs four times as fast as those for halves.
//
// Quants go in as they are, and activations as bytes with a scale for each group. An MMA then covers one
// group, of which each lane of a quad unpacks a quarter. What is common to a group's weights, its minimum and
// its zero, takes one MMA of halves for the whole step.
#pragma once

#include "cuda/gemm_tile.cuh"
#include "cuda/quad_bytes.cuh"

namespace ntx::cuda::gemm {

struct Bytes {
  // An octet's step is [pair of groups][token][lane of four] of 16 bytes, then the floats [token][group] that
  // scale those, then their sums as halves [token][group][half].
  static constexpr int kScalesAt = kOctet * kDepth, kSumsAt = kScalesAt + 16 * kOctet;
  static constexpr int kOctetBytes = kSumsAt + 16 * kOctet;
  static constexpr int kOctets = 8;  // the most of which two blocks fit a GeForce's multiprocessor
  template <class F>
  static constexpr bool kTakes = F::kQuantized;

  // Integers that are added to these bits are floats already, and larger by this much.
  static constexpr int kRaisedBits = 0x4b400000;
  static constexpr float kRaised = 0x1.8p23f;

  // As for Halves. A token's place in its octet counts 16 bytes, and four times that among the quants.
  static constexpr int kTokenBytes = 16;
  __device__ __forceinline__ static unsigned token_of(unsigned unit) {
    return 16 * unit < kScalesAt ? Halves::token_of(unit) : unit % kOctet;
  }
  __device__ __forceinline__ static unsigned source(unsigned unit, unsigned token) {
    const bool quants = 16 * unit < kScalesAt;
    return (quants ? Halves::source(unit, 0) : unit / kOctet * kOctet * 16) + token +
           (token & (quants ? 0x70 : 0)) * 3;
  }

  // As for Halves.
  struct Fragment {
    uint4 pairs[2];
    float2 scales[2][2];  // [pair][column]
    uint32_t sums;

    __device__ __forceinline__ void load(const uint8_t* step, RowRange tokens) {
      const unsigned own = column_token(tokens, lane_index() / kQuad) * kQuad + lane_index() % kQuad;
      NTX_UNROLL for (int i = 0; i < 4; ++i) {
        const unsigned token = column_token(tokens, lane_index() % kQuad * 2 + i % 2);
        scales[i / 2][i % 2] = reinterpret_cast<const float2*>(step + kScalesAt)[2 * token + i / 2];
        if (i < 2) pairs[i] = reinterpret_cast<const uint4*>(step)[i * kWarp + own];
      }
      sums = reinterpret_cast<const uint32_t*>(step + kSumsAt)[own];
    }
  };

  uint32_t quants[4][4][2];  // [row][group][half]
  // Of the group that has the lane's number in its quad.
  float scales[4][2];
  uint32_t offsets[4];
  bool halved;  // each half of a group has a scale of its own

  template <class F>
  __device__ __forceinline__ void unpack(int i, const uint8_t* row, unsigned first, unsigned own,
                                         const uint32_t* table) {
    const Group group = unpack_group<F>(row, first / 2 + own / 2, own % 2, table);
    scales[i][0] = group.scale[0], scales[i][1] = group.scale[1];
    offsets[i] = pack_halves(fmaf(group.scale[0], -F::kZero, group.offset[0]),
                             fmaf(group.scale[1], -F::kZero, group.offset[1]));
    halved = F::kScaleSpan == 16;
    uint32_t signs = 0;
    if constexpr (F::kCoded) signs = group_signs<F>(row, first + own);
    NTX_UNROLL for (unsigned index = 0; index < 4; ++index) {
      if constexpr (F::kCoded) {
        const Words<2> two = look_up_quarter<F, ItemReader>(
            table, row, first + index, own, F::kSigns ? __shfl_sync(kAllLanes, signs, index, kQuad) : 0);
        quants[i][index][0] = two.at[0], quants[i][index][1] = two.at[1];
      } else {
        const QuadBytes two = F::template quants<QuadBytes>(row + index / F::kGroups * F::kBytes,
                                                            {first / 2 + index / 2, index % 2});
        quants[i][index][0] = two.at[0], quants[i][index][1] = two.at[1];
      }
    }
  }
  __device__ __forceinline__ void clear(int i) { scales[i][0] = scales[i][1] = 0, offsets[i] = 0; }
  __device__ __forceinline__ void repeat_first_row() {
    NTX_UNROLL for (int i = 0; i < 8; ++i) quants[1][i / 2][i % 2] = quants[0][i / 2][i % 2];
    scales[1][0] = scales[0][0], scales[1][1] = scales[0][1], offsets[1] = offsets[0];
  }

  template <int Octets>
  __device__ __forceinline__ void multiply(const uint8_t* fragments, Sums<Octets>& sums) const {
    NTX_UNROLL for (int octet = 0; octet < Octets; ++octet) {
      const uint32_t b =
          reinterpret_cast<const uint32_t*>(fragments + octet * kOctetBytes + kSumsAt)[lane_index()];
      NTX_UNROLL for (int tile = 0; tile < 2; ++tile)
          mma(sums[octet][tile], offsets[2 * tile], offsets[2 * tile + 1], b);
    }
    NTX_UNROLL for (int pair = 0; pair < 2; ++pair) {
      halved ? multiply_pair<Octets, 2>(pair, fragments, sums)
             : multiply_pair<Octets, 1>(pair, fragments, sums);
    }
  }

  __device__ __forceinline__ void multiply(const Fragment& fragment, float (&sums)[4]) const {
    mma(sums, offsets[0], offsets[1], fragment.sums);
    NTX_UNROLL for (int pair = 0; pair < 2; ++pair) {
      halved ? TilePair<2>(*this, 0, pair).add(fragment.pairs[pair], fragment.scales[pair], sums)
             : TilePair<1>(*this, 0, pair).add(fragment.pairs[pair], fragment.scales[pair], sums);
    }
  }

 private:
  // Two groups of 16 rows.
  template <int Parts>
  struct TilePair {
    const uint32_t (*upper)[2], (*lower)[2];
    float by[2][2][Parts], lowering[2][2];  // [group][row]

    __device__ __forceinline__ TilePair(const Bytes& all, int tile, int pair)
        : upper(all.quants[2 * tile] + 2 * pair), lower(all.quants[2 * tile + 1] + 2 * pair) {
      NTX_UNROLL for (int at = 0; at < 4; ++at) {
        const int odd = at / 2, row = at % 2;
        float (&own)[Parts] = by[odd][row];
        NTX_UNROLL for (int part = 0; part < Parts; ++part) {
          own[part] = __shfl_sync(kAllLanes, all.scales[2 * tile + row][part], 2 * pair + odd, kQuad);
        }
        // Scales have few enough bits for this to be exact.
        lowering[odd][row] = -kRaised * (Parts == 1 ? own[0] : own[0] + own[Parts - 1]);
      }
    }

    __device__ __forceinline__ void add(uint4 b, const float2 (&token_scales)[2], float (&sums)[4]) const {
      NTX_UNROLL for (int odd = 0; odd < 2; ++odd) {
        const uint32_t front = odd ? b.z : b.x, back = odd ? b.w : b.y;
        int dots[Parts][4];
        if constexpr (Parts == 1) {
          mma_bytes<kRaisedBits>(dots[0], upper[odd][0], lower[odd][0], upper[odd][1], lower[odd][1], front,
                                 back);
        } else {
          mma_bytes<kRaisedBits>(dots[0], upper[odd][0], lower[odd][0], front);
          mma_bytes<kRaisedBits>(dots[1], upper[odd][1], lower[odd][1], back);
        }
        NTX_UNROLL for (int j = 0; j < 4; ++j) {
          float dot = lowering[odd][j / 2];
          NTX_UNROLL for (int part = 0; part < Parts; ++part) {
            dot = fmaf(bits_as<float>(dots[part][j]), by[odd][j / 2][part], dot);
          }
          sums[j] = fmaf(dot, odd ? token_scales[j % 2].y : token_scales[j % 2].x, sums[j]);
        }
      }
    }
  };

  template <int Octets, int Parts>
  __device__ __forceinline__ void multiply_pair(int pair, const uint8_t* fragments,
                                                Sums<Octets>& sums) const {
    const TilePair<Parts> tiles[2] = {{*this, 0, pair}, {*this, 1, pair}};
    NTX_UNROLL for (int octet = 0; octet < Octets; ++octet) {
      const uint8_t* own = fragments + octet * kOctetBytes;
      const uint4 b = reinterpret_cast<const uint4*>(own)[pair * kWarp + lane_index()];
      const float2* listed = reinterpret_cast<const float2*>(own + kScalesAt) + lane_index() % 4 * 4 + pair;
      const float2 token_scales[2] = {listed[0], listed[2]};
      NTX_UNROLL for (int tile = 0; tile < 2; ++tile) tiles[tile].add(b, token_scales, sums[octet][tile]);
    }
  }
};

}  // namespace ntx::cuda::gemm
