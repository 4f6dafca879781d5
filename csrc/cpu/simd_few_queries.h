// Attention for a few queries, with a head's dimensions across the lanes. Several queries share each load of
// a key or a value, which changes no bit of their results.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd_floating.h"
#include "cpu/simd_folding.h"

namespace ntx::cpu {
namespace {

constexpr float kHidden = -__builtin_inff();
constexpr float kNoPeak = -1e30f;  // finite, so that a page with nothing visible changes nothing

void finish_queries(const AttentionTask& task, const float* peaks, const float* totals) {
  for (int query = 0; query < task.queries(); ++query) {
    float* out = task.out(query);
    const float total = totals[query] + task.sink_weight(query, peaks[query]);
    task.report_total(query, peaks[query], total);
    for (int i = 0; i < task.shape().head_size; i += kLanes) store(out + i, load(out + i) / total);
  }
}

class FewQueries {
 public:
  explicit FewQueries(const AttentionTask& task)
      : task_(task), size_(task.shape().head_size), value_bytes_(task.shape().quantized ? 1 : 2) {
    for (int query = 0; query < task.queries(); ++query) {
      peaks_[query] = kNoPeak, totals_[query] = 0;
      memset(task.out(query), 0, size_ * sizeof(float));
    }
  }

  void run() {
    for (first_ = task_.first_slot(); first_ < task_.slots(); first_ += kPageSize) {
      keys_ = task_.halves(first_, false, spare_[0], narrow);
      values_ = task_.halves(first_, true, spare_[1], narrow);
      int query = 0;
      for (; query + kMostTogether <= task_.queries(); query += kMostTogether) attend<kMostTogether>(query);
      for (; query + 2 <= task_.queries(); query += 2) attend<2>(query);
      if (query < task_.queries()) attend<1>(query);
    }
    finish_queries(task_, peaks_, totals_);
  }

 private:
  static constexpr int kKeysTogether = 4, kMostTogether = kRegisters / 2 / kKeysTogether;

  // Pages are not adjacent, so the hardware cannot foresee the next one. It is fetched at the pace of the
  // work.
  const uint8_t* next_tile(bool of_values) const {
    return task_.tile(lesser(first_ + kPageSize, task_.slots() - 1), of_values);
  }
  NTX_INLINE void fetch(const uint8_t* tile, int first, int count) const {
    for (int at = 0; at < count; at += 32) __builtin_prefetch(tile + (first + at) * value_bytes_);
  }

  uint32_t seen_by(int query) const {
    uint32_t seen = task_.view(query).seen_from(first_, task_.masks);
    for (int key = 0; task_.attention->selection.bits && key < kPageSize; ++key)
      seen &= ~(uint32_t(!task_.sees(query, first_ + key)) << key);
    return seen;
  }

  template <int Queries>
  void attend(int first_query) {
    uint32_t seen[Queries], by_any = 0;
    for (int i = 0; i < Queries; ++i) by_any |= seen[i] = seen_by(first_query + i);
    if (by_any == 0) return;
    // Slots that none of them sees need not hold finite values.
    const int begin = __builtin_ctz(by_any), end = kPageSize - __builtin_clz(by_any);
    float weights[Queries][kPageSize], fades[Queries], *outs[Queries];
    score(first_query, weights);
    for (int i = 0; i < Queries; ++i)
      fades[i] = weigh(first_query + i, seen[i], weights[i]), outs[i] = task_.out(first_query + i);
    const uint8_t* next = first_query + Queries == task_.queries() ? next_tile(true) : nullptr;
    int at = 0;
    for (; at + 4 * kLanes <= size_; at += 4 * kLanes)
      add_values<4>(weights, fades, outs, at, begin, end, next);
    for (; at < size_; at += kLanes) add_values<1>(weights, fades, outs, at, begin, end, next);
  }

  template <int Queries>
  NTX_INLINE void score(int first_query, float (&scores)[Queries][kPageSize]) const {
    const float* queries[Queries];
    for (int i = 0; i < Queries; ++i) queries[i] = task_.query(first_query + i);
    const uint8_t* next = first_query == 0 ? next_tile(false) : nullptr;
    for (int key = 0; key < kPageSize; key += kKeysTogether) {
      if (next) fetch(next, key * size_, kKeysTogether * size_);
      Floats dots[Queries][kKeysTogether] = {};
      for (int at = 0; at < size_; at += kLanes) {
        NTX_UNROLL for (int k = 0; k < kKeysTogether; ++k) {
          const Floats part = load_halves(keys_ + (key + k) * size_ + at);
          NTX_UNROLL for (int i = 0; i < Queries; ++i) dots[i][k] =
              fused(load(queries[i] + at), part, dots[i][k]);
        }
      }
      NTX_UNROLL for (int i = 0; i < Queries; ++i)
          _mm_storeu_ps(scores[i] + key, sum_lanes_of_four(dots[i]) * task_.attention->scale);
    }
  }

  // Turns the scores into weights, and returns the factor by which earlier sums fade.
  float weigh(int query, uint32_t seen, float* scores) {
    for (int key = 0; task_.has_bias(first_) && key < kPageSize; ++key) {
      if (seen >> key & 1) scores[key] += task_.bias(query, first_ + key);
    }
    for (uint32_t hidden = ~seen; hidden != 0; hidden &= hidden - 1) scores[__builtin_ctz(hidden)] = kHidden;
    Floats peak = splat(peaks_[query]), total = splat(0);
    for (int key = 0; key < kPageSize; key += kLanes) peak = maximum(peak, load(scores + key));
    peak = splat(max_lanes(peak));
    const float fade = exponential(splat(peaks_[query]) - peak)[0];
    for (int key = 0; key < kPageSize; key += kLanes) {
      const Floats weights = exponential(load(scores + key) - peak);
      store(scores + key, weights);
      total += weights;
    }
    peaks_[query] = peak[0];
    totals_[query] = __builtin_fmaf(totals_[query], fade, sum_lanes(total));
    return fade;
  }

  template <int Vectors, int Queries>
  NTX_INLINE void add_values(const float (&weights)[Queries][kPageSize], const float* fades,
                             float* const* outs, int at, int begin, int end, const uint8_t* next) const {
    Floats sums[Queries][Vectors] = {};
    for (int key = begin; key < end; ++key) {
      if (next) fetch(next, key * size_ + at, Vectors * kLanes);
      NTX_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats part = load_halves(values_ + key * size_ + at + v * kLanes);
        NTX_UNROLL for (int i = 0; i < Queries; ++i) sums[i][v] =
            fused(splat(weights[i][key]), part, sums[i][v]);
      }
    }
    NTX_UNROLL for (int i = 0; i < Queries; ++i) {
      NTX_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* out = outs[i] + at + v * kLanes;
        store(out, fused(load(out), splat(fades[i]), sums[i][v]));
      }
    }
  }

  const AttentionTask& task_;
  const int size_, value_bytes_;
  float peaks_[kQueryTile], totals_[kQueryTile];
  uint16_t spare_[2][kPageSize * kMaxHeadSize];

  // Of the page under way.
  int first_ = 0;
  const uint16_t *keys_ = nullptr, *values_ = nullptr;
};

}  // namespace
}  // namespace ntx::cpu
