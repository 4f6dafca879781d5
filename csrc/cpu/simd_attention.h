// Attention a page at a time, with a running softmax.
#pragma once

#include "cpu/simd_few_queries.h"

namespace ntx::cpu {
namespace {

constexpr int kTileVectors = kQueryTile / kLanes;
constexpr int kTileLines = kRegisters / 2 / kTileVectors;

// out[line] = start(line) + the sum over i of factors[line * line_step + i * step] * tile[i].
template <class Start>
NTX_INLINE void combine_lines(const float* factors, int line_step, int step,
                              const Floats (*tile)[kTileVectors], int depth, Floats (*out)[kTileVectors],
                              int lines, Start start) {
  for (int first = 0; first < lines; first += kTileLines) {
    Floats sums[kTileLines][kTileVectors];
    NTX_UNROLL for (int line = 0; line < kTileLines; ++line) {
      NTX_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[line][v] = start(first + line, v);
    }
    for (int i = 0; i < depth; ++i) {
      NTX_UNROLL for (int line = 0; line < kTileLines; ++line) {
        const Floats factor = splat(factors[(first + line) * line_step + i * step]);
        NTX_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[line][v] =
            fused(factor, tile[i][v], sums[line][v]);
      }
    }
    NTX_UNROLL for (int line = 0; line < kTileLines; ++line) {
      NTX_UNROLL for (int v = 0; v < kTileVectors; ++v) out[first + line][v] = sums[line][v];
    }
  }
}

// Many queries: one in each lane, so that no sum runs across lanes.
void attend_by_tile(const AttentionTask& task) {
  const int size = task.shape().head_size;
  const float scale = task.attention->scale;
  Floats queries[kMaxHeadSize][kTileVectors], sums[kMaxHeadSize][kTileVectors],
      scores[kPageSize][kTileVectors];
  Floats peaks[kTileVectors], totals[kTileVectors], fades[kTileVectors];
  float page[kPageSize * kMaxHeadSize];
  uint16_t spare[kPageSize * kMaxHeadSize];

  int shared_trunk = task.slots(), shared_start = 0;  // all queries see what lies between
  for (int lane = 0; lane < kQueryTile; ++lane) {
    const int query = lesser(lane, task.queries() - 1);
    const float* q = task.query(query);
    for (int i = 0; i < size; ++i) queries[i][lane / kLanes][lane % kLanes] = q[i] * scale;
    shared_trunk = lesser(shared_trunk, task.view(query).trunk);
    shared_start = greater(shared_start, task.view(query).first);
  }
  memset(sums, 0, size * sizeof sums[0]);
  for (int v = 0; v < kTileVectors; ++v) peaks[v] = splat(kNoPeak), totals[v] = splat(0);

  for (int first = task.first_slot(); first < task.slots(); first += kPageSize) {
    const int count = lesser(kPageSize, task.slots() - first);
    const auto widen_page = [&](bool of_values) {
      const uint16_t* halves = task.halves(first, of_values, spare, narrow);
      for (int i = 0; i < kPageSize * size; i += kLanes) store(page + i, load_halves(halves + i));
    };
    widen_page(false);
    combine_lines(page, size, 1, queries, size, scores, count, [](int, int) { return splat(0); });
    for (int query = 0; task.has_bias(first) && query < task.queries(); ++query) {
      for (int key = 0; key < count; ++key)
        scores[key][query / kLanes][query % kLanes] += task.bias(query, first + key);
    }
    const bool cut = first < shared_start || task.shape().sparse;
    for (int query = 0; (cut || first + count > shared_trunk) && query < task.queries(); ++query) {
      for (int key = cut ? 0 : greater(0, task.view(query).trunk - first); key < count; ++key) {
        if (!task.sees(query, first + key)) scores[key][query / kLanes][query % kLanes] = kHidden;
      }
    }

    for (int v = 0; v < kTileVectors; ++v) {
      Floats peak = peaks[v];
      for (int key = 0; key < count; ++key) peak = maximum(peak, scores[key][v]);
      fades[v] = exponential(peaks[v] - peak);
      peaks[v] = peak;
      totals[v] *= fades[v];
      for (int key = 0; key < count; ++key) totals[v] += scores[key][v] = exponential(scores[key][v] - peak);
    }
    widen_page(true);
    combine_lines(page, 1, size, scores, count, sums, size,
                  [&](int i, int v) { return sums[i][v] * fades[v]; });
  }

  for (int query = 0; query < task.queries(); ++query) {
    const int v = query / kLanes, lane = query % kLanes;
    totals[v][lane] += task.sink_weight(query, peaks[v][lane]);
    task.report_total(query, peaks[v][lane], totals[v][lane]);
  }
  for (int i = 0; i < size; ++i) {
    for (int v = 0; v < kTileVectors; ++v) sums[i][v] /= totals[v];
  }
  for (int query = 0; query < task.queries(); ++query) {
    float* out = task.out(query);
    for (int i = 0; i < size; ++i) out[i] = sums[i][query / kLanes][query % kLanes];
  }
}

// A few queries, with every sum in the order that attend_by_tile gives it.
void attend_in_order(const AttentionTask& task) {
  constexpr int kKeyVectors = kPageSize / kLanes, kValueVectors = 4;
  const int size = task.shape().head_size;
  alignas(64) float keys[kMaxHeadSize][kPageSize], queries[kQueryTile / 4][kMaxHeadSize];
  float peaks[kQueryTile], totals[kQueryTile];
  uint16_t spare[kPageSize * kMaxHeadSize];
  for (int query = 0; query < task.queries(); ++query) {
    peaks[query] = kNoPeak, totals[query] = 0;
    for (int i = 0; i < size; ++i) queries[query][i] = task.query(query)[i] * task.attention->scale;
    memset(task.out(query), 0, size * sizeof(float));
  }

  for (int first = task.first_slot(); first < task.slots(); first += kPageSize) {
    const uint16_t* halves = task.halves(first, false, spare, narrow);
    for (int key = 0; key < kPageSize; key += 8) {
      for (int i = 0; i < size; i += 8) {
        store_transposed(keys + i, key, [&](int row) {
          return _mm256_cvtph_ps(
              _mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + (key + row) * size + i)));
        });
      }
    }
    const uint16_t* values = task.halves(first, true, spare, narrow);
    const int next = lesser(first + kPageSize, task.slots() - 1), tile_bytes = task.shape().tile_bytes();
    const uint8_t *next_keys = task.tile(next, false), *next_values = task.tile(next, true);
    for (int query = 0; query < task.queries(); ++query) {
      const int count = lesser(kPageSize, task.view(query).slot + 1 - first);
      if (count <= 0) continue;
      for (int at = 64 * query; at < tile_bytes; at += 64 * task.queries()) {
        __builtin_prefetch(next_keys + at, 0, 2);
        __builtin_prefetch(next_values + at, 0, 2);
      }
      Floats scores[kKeyVectors] = {};
      for (int i = 0; i < size; ++i) {
        NTX_UNROLL for (int v = 0; v < kKeyVectors; ++v) scores[v] =
            fused(load(keys[i] + v * kLanes), splat(queries[query][i]), scores[v]);
      }
      float weights[kPageSize];
      memcpy(weights, scores, sizeof weights);
      for (int key = 0; task.has_bias(first) && key < count; ++key)
        weights[key] += task.bias(query, first + key);
      for (int key = 0; key < kPageSize; ++key) {
        if (key >= count || !task.sees(query, first + key)) weights[key] = kHidden;
      }
      Floats peak = splat(peaks[query]);
      for (int key = 0; key < kPageSize; key += kLanes) peak = maximum(peak, load(weights + key));
      peak = splat(max_lanes(peak));
      const Floats fade = exponential(splat(peaks[query]) - peak);
      peaks[query] = peak[0];
      for (int key = 0; key < kPageSize; key += kLanes)
        store(weights + key, exponential(load(weights + key) - peak));
      float total = totals[query] * fade[0];
      for (int key = 0; key < count; ++key) total += weights[key];
      totals[query] = total;

      float* out = task.out(query);
      const auto add_values = [&]<int Vectors>(int i) {
        Floats sums[Vectors];
        NTX_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = load(out + i + v * kLanes) * fade;
        for (int key = 0; key < count; ++key) {
          NTX_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] =
              fused(load_halves(values + key * size + i + v * kLanes), splat(weights[key]), sums[v]);
        }
        NTX_UNROLL for (int v = 0; v < Vectors; ++v) store(out + i + v * kLanes, sums[v]);
      };
      int i = 0;
      for (; i + kValueVectors * kLanes <= size; i += kValueVectors * kLanes)
        add_values.operator()<kValueVectors>(i);
      for (; i < size; i += kLanes) add_values.operator()<1>(i);
    }
  }
  finish_queries(task, peaks, totals);
}

void attend(const AttentionTask& task) {
  if (task.shape().head_size % kLanes != 0) return kReferenceKernels.attend(task);
  task.queries() > kQueryTile / 4 ? attend_by_tile(task)
  : kExact                        ? attend_in_order(task)
                                  : FewQueries(task).run();
}

}  // namespace
}  // namespace ntx::cpu
