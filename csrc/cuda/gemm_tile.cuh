// The arithmetic of the GEMM kernels: 128 rows of weights times some octets of tokens.
//
// The order of a dot product's terms is free, as long as both sides agree. So each lane unpacks whole groups
// of 32 weights straight into its MMA operands, and the activations are written beforehand in the matching
// order. Weights never exist as halves outside registers.
#pragma once

#include <type_traits>

#include "cuda/block.cuh"
#include "cuda/shared_table.cuh"
#include "quant/group.h"

namespace ntx::cuda::gemm {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kWarpRows = 32;  // of weights; a lane has four of them, eight apart
constexpr int kBlockRows = kWarps * kWarpRows;
constexpr int kDepth = 4 * kGroup;  // terms in a step: a group for each of four lanes
constexpr int kOctet = 8;           // tokens in one MMA
constexpr int kMaxOctets = 16;

// Fragments are [tile of kMaxOctets][step][octet], so a block's copies for a step lie at fixed distances.
// This counts octets' steps.
NTX_INLINE unsigned fragment_index(unsigned octet, unsigned step, unsigned steps) {
  return (octet / kMaxOctets * steps + step) * kMaxOctets + octet % kMaxOctets;
}

// How a warp's weight rows wait in shared memory: whole blocks, for one step or two.
//
// A copy that shifts a sector of 32 bytes by half of its size fetches it twice. Where that would set the
// speed, rows keep their place in their `Sectors`, if the format's wide loads allow it without conflicts.
template <class F, bool Sectors = false>
struct Staging {
  static constexpr int kWeights = greater(F::kWeights, kDepth);
  static constexpr int kSteps = kWeights / kDepth;
  static constexpr int kBytes = kWeights / F::kWeights * F::kBytes;
  static constexpr int kUnit = Sectors && F::kQuantized && F::kAlign == 16 ? 32 : 16;
  // Room to start anywhere in a unit, and an odd number of units, against bank conflicts.
  static constexpr int kPitch = (ceil_div(kBytes + (F::kAlign == kUnit ? 0 : 16), kUnit) | 1) * kUnit;
};

template <class F>
__device__ __forceinline__ void unpack_halves(const uint8_t* row, unsigned index, const uint32_t* table,
                                              uint32_t (&pairs)[16]) {
  if constexpr (F::kQuantized) {
    Group group = unpack_group<F>(row, index / 2, index % 2, table);
    // A byte under the exponent 0x64 is the half 1024 + byte. As the second operand, the exponents would
    // take the place of the selector, which would then be moved into a register each time.
    uint32_t exponents = 0x64646464u, base = (0x6400u + F::kZero) * 0x10001u;
    if constexpr (std::is_same_v<F, format::Q4_K>) {
      // Under 0x54 it is 64 + byte / 16, so high nibbles need no shift.
      const WordBytes both = WordBytes::load<16>(row + 16 + index / 2 * 32);
      group.quants = WordBytes::generate([&](int i) { return both.at[i] & 0x0f0f0f0fu << index % 2 * 4; });
      if (index % 2) exponents = 0x54545454u, base = 0x54005400u;
    }
    NTX_UNROLL for (int i = 0; i < 16; ++i) {
      const uint32_t raised = pick_bytes(exponents, group.quants.at[i / 2], i % 2 ? 0x0706 : 0x0504);
      pairs[i] =
          fused_halves(subtract_halves(raised, base), pack_halves(group.scale[i / 8], group.scale[i / 8]),
                       pack_halves(group.offset[i / 8], group.offset[i / 8]));
    }
  } else {
    const Words<8 * F::kBytes> words = load_words<8 * F::kBytes, 16>(row + index * kGroup * F::kBytes);
    NTX_UNROLL for (int i = 0; i < 16; ++i) {
      if constexpr (std::is_same_v<F, format::F16>) {
        pairs[i] = words.at[i];
      } else if constexpr (std::is_same_v<F, format::BF16>) {
        pairs[i] = pack_halves(bits_as<float>(words.at[i] << 16), bits_as<float>(words.at[i] & 0xffff0000u));
      } else {
        pairs[i] = pack_halves(bits_as<float>(words.at[2 * i]), bits_as<float>(words.at[2 * i + 1]));
      }
    }
  }
}

// A lane's part in moving its weight rows from memory to MMA operands.
//
// Address arithmetic starts from opaque values, or the compiler would move it out of the loop, where it does
// not fit the registers.
template <int Rows, bool Sectors = false>
struct WeightRows {
  template <class F>
  using Staging = gemm::Staging<F, Sectors>;

  const uint8_t* tile;     // the block's first row, which is aligned
  uint32_t offsets[Rows];  // from there; rows past the matrix repeat its last one
  int width;
  int warp_stage;  // in shared memory

  template <class F>
  __device__ __forceinline__ uint32_t offset(int i, unsigned step) const {
    return offsets[i] + step / Staging<F>::kSteps * Staging<F>::kBytes;
  }
  template <class F>
  __device__ __forceinline__ int skew(int i, unsigned step) const {
    return F::kAlign == Staging<F>::kUnit ? 0 : offset<F>(i, step) % Staging<F>::kUnit;
  }
  template <class F>
  __device__ __forceinline__ uint8_t* stage(int i, unsigned lane) const {
    const unsigned place = Staging<F>::kUnit == 16 ? lane / 4 + 8 * i : lane / 4 * Rows + i;
    return shared_memory() + warp_stage + place * Staging<F>::kPitch;
  }

  template <class F>
  __device__ __forceinline__ void fetch(unsigned step, unsigned lane) const {
    int bytes = Staging<F>::kBytes;
    if (F::kWeights < kDepth) bytes = lesser(kDepth, width - int(step) * kDepth) / F::kWeights * F::kBytes;
    const int own = lane % 4 * 16;
    NTX_UNROLL for (int i = 0; i < Rows; ++i) {
      const uint8_t* from = tile + (offset<F>(i, step) - skew<F>(i, step) + own);
      NTX_UNROLL for (int at = 0; at < Staging<F>::kPitch; at += 64) {
        if (at + own < bytes + skew<F>(i, step)) copy_async(stage<F>(i, lane) + own + at, from + at);
      }
    }
  }

  template <class F, class Arithmetic>
  __device__ __forceinline__ void unpack(unsigned step, unsigned lane, const uint32_t* table,
                                         Arithmetic& operand) const {
    NTX_UNROLL for (int i = 0; i < Rows; ++i) {
      operand.template unpack<F>(i, stage<F>(i, lane) + skew<F>(i, step), step % Staging<F>::kSteps * 4,
                                 lane % 4, table);
    }
    if (F::kWeights < kDepth && int(step * kDepth + lane % 4 * kGroup) >= width) {
      NTX_UNROLL for (int i = 0; i < Rows; ++i) operand.clear(i);
    }
  }

  // Once the stage is in registers it is refilled, and that overlaps with the MMAs.
  template <class F, class Arithmetic>
  __device__ __forceinline__ void unpack_and_refill(int plain_step, int end_step, const uint32_t* table,
                                                    Arithmetic& operand) const {
    const unsigned step = opaque(plain_step), lane = opaque(threadIdx.x) % kWarp;
    unpack<F>(step, lane, table, operand);
    if ((step + 1) % Staging<F>::kSteps != 0 || plain_step + 1 >= end_step) return;
    __syncwarp();
    fetch<F>(step + 1, lane);
  }
};

template <int Octets>
using Sums = float[Octets][2][4];

// Columns past the last token repeat it.
__device__ __forceinline__ unsigned column_token(RowRange tokens, int column) {
  return tokens.first + lesser(column, tokens.count - 1);
}

// A lane's four groups of a step, as halves, and their product with activations that are halves too.
struct Halves {
  // An octet's step is [quarter of a group][token][group] of 16 bytes.
  static constexpr int kOctetBytes = kOctet * kDepth * 2;
  template <class F>
  static constexpr bool kTakes = true;

  // For gathering. A `unit` is 16 bytes of an octet's step. A `token` is where its own octet starts, plus
  // kTokenBytes for each token before it there.
  static constexpr int kTokenBytes = 64;
  __device__ __forceinline__ static unsigned token_of(unsigned unit) { return unit % kWarp / 4; }
  __device__ __forceinline__ static unsigned source(unsigned unit, unsigned token) {
    return (unit / kWarp * kWarp + unit % 4) * 16 + token;
  }

  // A lane's part of an octet's step, for some of its tokens.
  struct Fragment {
    uint4 quarters[4];

    __device__ __forceinline__ void load(const uint8_t* step, RowRange tokens) {
      const unsigned own = column_token(tokens, lane_index() / 4) * 4 + lane_index() % 4;
      NTX_UNROLL for (int i = 0; i < 4; ++i) quarters[i] =
          reinterpret_cast<const uint4*>(step)[i * kWarp + own];
    }
  };

  uint32_t pairs[4][16];

  // The step's groups start at `first`, and the lane is the `own`th of its four.
  template <class F>
  __device__ __forceinline__ void unpack(int i, const uint8_t* row, unsigned first, unsigned own,
                                         const uint32_t* table) {
    unpack_halves<F>(row, first + own, table, pairs[i]);
  }
  __device__ __forceinline__ void clear(int i) { NTX_UNROLL for (int j = 0; j < 16; ++j) pairs[i][j] = 0; }
  __device__ __forceinline__ void repeat_first_row() {
    NTX_UNROLL for (int j = 0; j < 16; ++j) pairs[1][j] = pairs[0][j];
  }

  template <int Octets>
  __device__ __forceinline__ void multiply(const uint8_t* fragments, Sums<Octets>& sums) const {
    constexpr int kTogether = lesser(Octets, 2);  // independent MMAs between two that share a sum
    NTX_UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
      NTX_UNROLL for (int first = 0; first < Octets; first += kTogether) {
        uint4 b[kTogether];
        NTX_UNROLL for (int i = 0; i < kTogether; ++i) {
          b[i] = reinterpret_cast<const uint4*>(fragments +
                                                (first + i) * kOctetBytes)[quarter * kWarp + lane_index()];
        }
        NTX_UNROLL for (int half = 0; half < 2; ++half) {
          const int k = 4 * quarter + 2 * half;
          NTX_UNROLL for (int i = 0; i < kTogether; ++i) {
            NTX_UNROLL for (int tile = 0; tile < 2; ++tile) {
              const uint32_t (&upper)[16] = pairs[2 * tile], (&lower)[16] = pairs[2 * tile + 1];
              mma(sums[first + i][tile], upper[k], lower[k], upper[k + 1], lower[k + 1],
                  half ? b[i].z : b[i].x, half ? b[i].w : b[i].y);
            }
          }
        }
      }
    }
  }

  // The same for the first 16 rows and one octet.
  __device__ __forceinline__ void multiply(const Fragment& fragment, float (&sums)[4]) const {
    NTX_UNROLL for (int k = 0; k < 16; k += 2) {
      const uint4& b = fragment.quarters[k / 4];
      mma(sums, pairs[0][k], pairs[1][k], pairs[0][k + 1], pairs[1][k + 1], k % 4 ? b.z : b.x,
          k % 4 ? b.w : b.y);
    }
  }
};

// Adds the products of the steps up to `stop`, the first of which has been fetched. Each fetches the next, up
// to `end_step`.
//
// A loop of its own for each format is a tenth faster, since the sums then stay in their registers. It takes
// long to compile, so only the kernels that read long prompts have one.
template <class Arithmetic, FormatSet Set, int Octets, bool OwnLoops, class Fetch>
__device__ __forceinline__ void multiply_steps(WeightType type, const WeightRows<4>& rows, int first_step,
                                               int stop, int end_step, int table_offset, Sums<Octets>& sums,
                                               Fetch fetch_fragments) {
  const auto loop = [&](auto with_own_format) {
    for (int step = first_step; step < stop; ++step) {
      await_copies<0>();
      __syncthreads();
      if (step + 1 < end_step) fetch_fragments(step + 1);
      Arithmetic operand;
      with_own_format([&]<class F>(F) {
        if constexpr (Arithmetic::template kTakes<F>)
          rows.template unpack_and_refill<F>(step, end_step, shared_table(table_offset), operand);
      });
      commit_copies();
      operand.template multiply<Octets>(shared_memory() + step % 2 * (Octets * Arithmetic::kOctetBytes),
                                        sums);
    }
  };
  if constexpr (OwnLoops) {
    with_format<Set>(type, [&]<class F>(F format) {
      if constexpr (Arithmetic::template kTakes<F>) loop([&](auto visit) { visit(format); });
    });
  } else {
    loop([&](auto visit) { with_format<Set>(type, visit); });
  }
}

// Whether the thread has 16 bytes of each octet's step to copy.
template <class Arithmetic>
__device__ __forceinline__ bool copies_fragments(unsigned thread) {
  static_assert(Arithmetic::kOctetBytes <= 16 * kThreads);
  return Arithmetic::kOctetBytes == 16 * kThreads || 16 * thread < Arithmetic::kOctetBytes;
}

// As many as its registers allow.
constexpr int blocks_per_multiprocessor(int octets) { return octets <= 2 ? 4 : octets <= 4 ? 3 : 2; }

inline int warp_stage_bytes(WeightType type) {
  int bytes = 0;
  with_format(type, [&]<class F>(F) { bytes = kWarpRows * Staging<F>::kPitch; });
  return bytes;
}

}  // namespace ntx::cuda::gemm
