// A block writes a row of activations as the GEMM kernels read them.
#pragma once

#include "cuda/gemm_bytes.cuh"

namespace ntx::cuda::gemm {

constexpr int kLaneValues = 16;
constexpr int kSpan = kLaneValues * kWarp;  // what a warp takes at once

// Where a step of a row lies: in an octet's step, as one of its tokens.
struct StepPlace {
  uint8_t* octet;
  int token;
};

// Each takes 16 values of a token, from `first` on in the step.
__device__ __forceinline__ void write_halves(uint8_t* step, int token, int first, const float (&values)[16]) {
  if (!step) return;
  const auto pair = [&](int i) { return pack_halves(values[i], values[i + 1]); };
  uint4* to = reinterpret_cast<uint4*>(step) + first % kGroup / 8 * kWarp + token * 4 + first / kGroup;
  to[0] = {pair(0), pair(2), pair(4), pair(6)};
  to[kWarp] = {pair(8), pair(10), pair(12), pair(14)};
}

__device__ __forceinline__ void write_bytes(uint8_t* step, int token, int first, const float (&values)[16]) {
  float peak = 0, fault = 0, sum = 0;
  NTX_UNROLL for (int i = 0; i < 16; ++i) peak = fmaxf(peak, fabsf(values[i])),
                                          fault = fmaf(values[i], 0, fault);
  const float scale = fmaxf(warp_max<2>(peak), 1e-30f) / 127 + warp_sum<2>(fault), inverse = 1 / scale;
  uint32_t words[4] = {};
  NTX_UNROLL for (int i = 0; i < 16; ++i) {
    const float raised = fmaf(values[i], inverse, Bytes::kRaised);
    words[i / 4] |= (bits_as<uint32_t>(raised) & 0xff) << i % 4 * 8;
    sum += raised - Bytes::kRaised;
  }
  const float other_sum = __shfl_xor_sync(kAllLanes, sum, 1);
  if (!step) return;
  const int group = first / kGroup, half = first / 16 % 2;
  uint32_t* to =
      reinterpret_cast<uint32_t*>(step) + (group / 2 * kWarp + token * 4) * 4 + group % 2 * 2 + half;
  NTX_UNROLL for (int lane = 0; lane < 4; ++lane) to[4 * lane] = words[lane];
  if (half) return;
  reinterpret_cast<float*>(step + Bytes::kScalesAt)[token * 4 + group] = scale;
  reinterpret_cast<uint32_t*>(step + Bytes::kSumsAt)[token * 4 + group] =
      pack_halves(sum * scale, other_sum * scale);
}

// Of shared memory.
NTX_INLINE int span_notes_bytes(int width) { return round_up(ceil_div(width, kSpan), 2) * sizeof(float2); }

// A row is scaled to the middle of the range of halves, which its values or their sums could otherwise leave.
// Returns the factor that undoes this, and applies the norm. No bit depends on the size of the block, or on
// how many spans a warp holds in registers.
template <class Arithmetic, int Held, class PlaceOf>
__device__ __forceinline__ float write_row(const InputView& input, int row, float2* notes, PlaceOf place_of) {
  const int spans = ceil_div(input.width, kSpan), warps = blockDim.x / kWarp;
  float values[Held][kLaneValues], squares[Held];
  const auto first_of = [](int span) { return span * kSpan + lane_index() * kLaneValues; };
  const auto load = [&](int span) {
    NTX_UNROLL for (int i = 0; i < Held; ++i) {
      const int first = first_of(span + i * warps);
      squares[i] = load_inputs(input, row, first < input.width ? first : 0, values[i]);
    }
  };
  for (int span = warp_index(); span < spans; span += Held * warps) {
    load(span);
    NTX_UNROLL for (int i = 0; i < Held; ++i) {
      float peak = 0;
      NTX_UNROLL for (int j = 0; j < kLaneValues; ++j) peak = fmaxf(peak, fabsf(values[i][j]));
      const int own = span + i * warps;
      const float2 note = {warp_max(peak), warp_sum(first_of(own) < input.width ? squares[i] : 0)};
      if (lane_index() == 0 && own < spans) notes[own] = note;
    }
  }
  __syncthreads();
  float2 all = {0, 0};
  for (int span = lane_index(); span < spans; span += kWarp)
    all = {fmaxf(all.x, notes[span].x), all.y + notes[span].y};
  const float unit = fmaxf(warp_max(all.x) * 0x1p-10f, 1e-30f), inverse = 1 / unit;
  const float factor = input.norm ? inverse_rms(warp_sum(all.y), input.width, input.norm_epsilon) : 1;

  for (int span = warp_index(); span < spans; span += Held * warps) {
    if (spans > Held * warps) load(span);
    NTX_UNROLL for (int i = 0; i < Held; ++i) {
      const int first = first_of(span + i * warps);
      NTX_UNROLL for (float& value : values[i]) value = first < input.width ? value * inverse : 0;
      // A warp's lanes stay together, with or without anything to write.
      const StepPlace to = first < round_up(input.width, kDepth) ? place_of(first / kDepth) : StepPlace{};
      if constexpr (std::is_same_v<Arithmetic, Bytes>) {
        write_bytes(to.octet, to.token, first % kDepth, values[i]);
      } else {
        write_halves(to.octet, to.token, first % kDepth, values[i]);
      }
    }
  }
  return unit * factor;
}

}  // namespace ntx::cuda::gemm
