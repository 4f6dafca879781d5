// The running softmax of both attention kernels. Scores and peaks are in powers of two.
#pragma once

#include "cuda/block.cuh"

namespace ntx::cuda {

constexpr float kNoPeak = -1e30f;  // finite, so that a step with nothing visible changes nothing

// Of a query's scores from key `first` on, 32 at most, keeps those whose bit is set.
template <int ScoreOctets>
__device__ __forceinline__ void hide_unseen(int half, float (&scores)[ScoreOctets][4], int first,
                                            uint32_t seen) {
  constexpr int kScores = 2 * lesser(ScoreOctets, 4);
  seen >>= lane_index() % 4 * 2;
  NTX_UNROLL for (int i = 0; i < kScores; ++i) {
    if (!(seen >> (i / 2 * 8 + i % 2) & 1)) scores[first / 8 + i / 2][2 * half + i % 2] = -INFINITY;
  }
}

// Turns a query's scores into weights, and fades what has been summed so far if the peak has risen. A lane's
// MMA results are of two queries, and `half` says which.
template <int ScoreOctets, int SumOctets>
__device__ __forceinline__ void soften(int half, float (&scores)[ScoreOctets][4], float (&sums)[SumOctets][4],
                                       float& peak, float& total) {
  const auto score = [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
  float risen = peak;
  NTX_UNROLL for (int i = 0; i < 2 * ScoreOctets; ++i) risen = fmaxf(risen, score(i));
  risen = warp_max<4>(risen);
  const float fade = power_of_two(peak - risen);
  peak = risen;
  total *= fade;
  NTX_UNROLL for (int i = 0; i < 2 * ScoreOctets; ++i) total += score(i) = power_of_two(score(i) - risen);
  NTX_UNROLL for (int i = 0; i < 2 * SumOctets; ++i) sums[i / 2][2 * half + i % 2] *= fade;
}

template <int SumOctets>
__device__ __forceinline__ void restart(int half, float (&sums)[SumOctets][4], float& peak, float& total) {
  peak = kNoPeak, total = 0;
  NTX_UNROLL for (int i = 0; i < SumOctets; ++i) sums[i][2 * half] = sums[i][2 * half + 1] = 0;
}

struct Query {
  int row, head;

  __device__ __forceinline__ size_t place(const Attention& attention) const {
    return size_t(row) * attention.shape.heads + head;
  }
  // What turns its sums into its result. One of the threads that have it `reports`.
  __device__ __forceinline__ float final_factor(const Attention& attention, float peak, float total,
                                                bool reports) const {
    if (attention.sinks)
      total += power_of_two(fmaf(attention.sinks[row * attention.sink_stride + head], kLog2E, -peak));
    if (attention.log_totals && reports) attention.log_totals[place(attention)] = peak / kLog2E + logf(total);
    return 1 / total;
  }
};

}  // namespace ntx::cuda
