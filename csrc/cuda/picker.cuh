#pragma once

#include <climits>

#include "core/picks.h"
#include "cuda/block.cuh"

namespace ntx::cuda {

// One row's choice, by a warp. It follows Routes::choose.
class Picker {
 public:
  // For each warp, from the start of the block's.
  static NTX_INLINE size_t shared_bytes(const Picking& picking) {
    return 3 * picking.experts * sizeof(float);
  }

  __device__ __forceinline__ explicit Picker(const Picking& picking)
      : picking_(picking),
        experts_(picking.experts),
        scores_(reinterpret_cast<float*>(shared_memory() + warp_index() * shared_bytes(picking))),
        ranks_(scores_ + experts_),
        spare_(ranks_ + experts_) {}

  __device__ __forceinline__ void run(int row) const {
    const Routing& routing = picking_.routing;
    const bool by_logits = routing.logits_suffice(picking_.bias);
    float total = score(picking_.logits + size_t(row) * experts_, by_logits), first_score = 0;
    if (routing.kept_groups < routing.groups) drop_weak_groups();
    Pick* picks = picking_.picks + size_t(row) * picking_.active;
    for (int i = 0; i < picking_.active; ++i) {
      const int expert = take_best();
      if (i == 0) first_score = scores_[expert];
      if (i % kWarp == lane_index()) picks[i].expert = expert, spare_[i] = scores_[expert];
    }
    float sum = 0;
    for (int i = lane_index(); i < picking_.active; i += kWarp) {
      if (by_logits) spare_[i] = expf(spare_[i] - first_score);
      sum += spare_[i];
    }
    if (routing.normalised) total += warp_sum(sum);
    total += routing.normalised ? 1e-20f : 1;
    for (int i = lane_index(); i < picking_.active; i += kWarp)
      picks[i].weight = spare_[i] / total * routing.scale;
  }

 private:
  static constexpr int kAtOnce = 8;  // loads in flight
  static constexpr int kTaken = -1;  // the bits of a rank that is below all others

  // Returns zero, or NaN if a logit is not finite.
  __device__ __forceinline__ float score(const float* logits, bool by_logits) const {
    float peak = -INFINITY, fault = 0, total = 0;
    for (int first = lane_index(); first < experts_; first += kAtOnce * kWarp) {
      float loaded[kAtOnce];
      NTX_UNROLL for (int i = 0; i < kAtOnce; ++i) loaded[i] =
          logits[lesser(first + i * kWarp, experts_ - 1)];
      NTX_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kWarp < experts_) scores_[first + i * kWarp] = loaded[i];
        peak = fmaxf(peak, loaded[i]), fault += loaded[i] * 0;
      }
    }
    const bool as_given = by_logits || picking_.routing.softplus,
               softmax = !as_given && !picking_.routing.sigmoid;
    if (softmax) {
      peak = warp_max(peak);
      for (int i = lane_index(); i < experts_; i += kWarp) total += scores_[i] = expf(scores_[i] - peak);
      total = warp_sum(total);
    }
#pragma unroll 4
    for (int i = lane_index(); i < experts_; i += kWarp) {
      if (!as_given) scores_[i] = softmax ? scores_[i] / total : 1 / (1 + expf(-scores_[i]));
      ranks_[i] =
          fmaxf(scores_[i] + (picking_.bias ? picking_.bias[i] : 0), -INFINITY);  // which is never NaN
    }
    __syncwarp();
    return warp_sum(fault);
  }

  __device__ __forceinline__ void drop_weak_groups() const {
    const int groups = picking_.routing.groups, size = experts_ / groups;
    for (int group = lane_index(); group < groups; group += kWarp) {
      float best = -INFINITY, second = -INFINITY;
      for (int i = group * size; i < (group + 1) * size; ++i) {
        second = fmaxf(second, fminf(best, ranks_[i]));
        best = fmaxf(best, ranks_[i]);
      }
      spare_[group] = size > 1 ? best + second : best;
    }
    __syncwarp();
    for (int group = lane_index(); group < groups; group += kWarp) {
      int better = 0;
      for (int other = 0; other < groups; ++other)
        better += spare_[other] > spare_[group] || (spare_[other] == spare_[group] && other < group);
      for (int i = 0; i < size && better >= picking_.routing.kept_groups; ++i)
        ranks_[group * size + i] = -INFINITY;
    }
    __syncwarp();
  }

  // Of equals, the earlier wins.
  __device__ __forceinline__ int take_best() const {
    int best = INT_MAX, found = INT_MAX;
    for (int first = lane_index(); first < experts_; first += kAtOnce * kWarp) {
      NTX_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const int expert = first + i * kWarp;
        const int bits = expert < experts_ ? __float_as_int(ranks_[expert]) : kTaken;
        // Integers that fall as the floats rise take one instruction to compare across the warp.
        const int key = bits < 0 ? bits & INT_MAX : -bits;
        if (key < best) best = key, found = expert;
      }
    }
    const int expert =
        __reduce_min_sync(kAllLanes, best == __reduce_min_sync(kAllLanes, best) ? found : INT_MAX);
    if (expert == found) ranks_[expert] = bits_as<float>(kTaken);
    return expert;
  }

  const Picking& picking_;
  const int experts_;
  float *const scores_, *const ranks_, *const spare_;
};

}  // namespace ntx::cuda
