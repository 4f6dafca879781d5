// The CPU's kernels, once for each instruction set. One thread runs a kernel; cpu/executor.cpp deals them
// out.
#pragma once

#include <string>
#include <vector>

#include "core/backend.h"
#include "cpu/delta_update.h"

namespace ntx::cpu {

constexpr int kSpan = 256;      // quantised activations are padded with zeros to a multiple of this
constexpr int kPanelRows = 32;  // weight rows that are unpacked together
constexpr int kFewTokens = 4;   // too few to repay that
constexpr int kQueryTile = 32;  // an attention task covers at most this many (row, head) pairs
constexpr int kMaxHeadSize = 576;
// Hardware prefetchers stop at page boundaries and start late.
constexpr size_t kPrefetchDistance = 8 * kKiB;

// The input of a product. Each row is there as floats and, for quantised weights, as int8.
struct Activations {
  int rows = 0, width = 0;
  int stride = 0;           // width rounded up to kSpan
  float* values = nullptr;  // [row][stride]
  int8_t* quants = nullptr;
  float* scales = nullptr;   // for each 32 quants
  float* sums_32 = nullptr;  // scale * the sum of 32 quants
  float* sums_16 = nullptr;

  NTX_INLINE Activations part(RowRange range) const {
    const size_t at = size_t(range.first) * stride;
    return {range.count,      width, stride, values + at, quants + at, scales + at / 32, sums_32 + at / 32,
            sums_16 + at / 16};
  }
  // Some whole spans of one row, as a row of their own.
  NTX_INLINE Activations stretch(int row, int first, int count) const {
    const size_t at = size_t(row) * stride + first;
    return {1,
            lesser(count, width - first),
            count,
            values + at,
            quants + at,
            scales + at / 32,
            sums_32 + at / 32,
            sums_16 + at / 16};
  }
};

// Consecutive query heads of one KV head, for some rows of one sequence.
struct AttentionTask {
  const Attention* attention;
  const RowView* rows;  // of the whole pass
  const PageAddress* pages;
  const uint32_t* masks;
  RowRange range;
  int first_head, heads;
  // Rows whose keys and values are still in Attention::qkv, from where they come more exactly than from int8.
  RowRange fresh;

  NTX_INLINE const KvShape& shape() const { return attention->shape; }
  NTX_INLINE int kv_head() const { return first_head / shape().heads_per_kv(); }
  NTX_INLINE int queries() const { return range.count * heads; }
  NTX_INLINE const RowView& view(int query) const { return rows[range.first + query / heads]; }
  NTX_INLINE const float* query(int query) const {
    return attention->qkv + at(query, shape().qkv_width(), shape().query_stride());
  }
  NTX_INLINE float* out(int query) const {
    return attention->out + at(query, shape().query_width(), shape().head_size);
  }
  NTX_INLINE int slots() const { return rows[range.first + range.count - 1].slot + 1; }
  NTX_INLINE bool sees(int query, int slot) const {
    return view(query).sees(slot, masks) && attention->selection.has(range.first + query / heads, slot);
  }
  // No query sees a page before the one that starts here.
  NTX_INLINE int first_slot() const {
    int first = slots();
    for (int row = 0; row < range.count; ++row) first = lesser(first, rows[range.first + row].first);
    return first / kPageSize * kPageSize;
  }
  // What the query's sink adds to a softmax whose peak weighs 1.
  NTX_INLINE float sink_weight(int query, float peak) const {
    return attention->sinks ? __builtin_expf(attention->sinks[at(query, attention->sink_stride, 1)] - peak)
                            : 0;
  }
  NTX_INLINE float bias(int query, int slot) const {
    return attention->bias.of(at(query, shape().heads, 1), view(query).slot - slot);
  }
  // Whether any key of the page that starts at slot `first` may have a bias.
  NTX_INLINE bool has_bias(int first) const {
    return shape().biased && rows[range.first].slot - (first + kPageSize) < attention->bias.reach;
  }
  NTX_INLINE void report_total(int query, float peak, float total) const {
    if (attention->log_totals)
      attention->log_totals[at(query, shape().heads, 1)] = peak + __builtin_logf(total);
  }
  NTX_INLINE uint8_t* tile(int slot, bool of_values) const {
    return pages[rows[range.first].table + slot / kPageSize].layer(attention->layer_offset) +
           shape().tile_offset(kv_head(), of_values);
  }

  // The tile that starts at slot `first`, as halves: in place, or else in `spare`.
  template <class Narrow>
  NTX_INLINE const uint16_t* halves(int first, bool of_values, uint16_t* spare, Narrow narrow) const {
    uint8_t* stored = tile(first, of_values);
    if (!shape().quantized) return reinterpret_cast<const uint16_t*>(stored);
    for (int start = 0; start < shape().tile_values(); start += KvShape::kGroup) {
      const float scale = half_to_float(shape().scales(stored)[start / KvShape::kGroup]);
      float values[KvShape::kGroup];
      for (int i = 0; i < KvShape::kGroup; ++i) values[i] = scale * int8_t(stored[start + i]);
      narrow(values, KvShape::kGroup, spare + start);
    }
    const int size = shape().head_size;
    const float* own = attention->qkv + shape().first_key() + (of_values ? shape().value_heads() * size : 0);
    for (int row = fresh.first; row < fresh.first + fresh.count && rows[row].own_slot() < first + kPageSize;
         ++row) {
      if (rows[row].own_slot() < first) continue;
      narrow(own + size_t(row) * shape().qkv_width() + kv_head() * size, size,
             spare + (rows[row].own_slot() - first) * size);
    }
    return spare;
  }

 private:
  NTX_INLINE size_t at(int query, int row_width, int head_width) const {
    return size_t(range.first + query / heads) * row_width + (first_head + query % heads) * head_width;
  }
};

// A thread's own memory: panel_bytes(input.width), aligned to 64.
struct Scratch {
  uint8_t* bytes;
  bool is_prepared;  // its last use was for the same input and type of weights
};

struct Kernels {
  const char* name;
  // Only the usual activation may be `clamped`. `out` may be `gate`.
  void (*gate)(const float* gate, const float* up, int count, Activation activation, bool clamped,
               float* out);
  void (*narrow)(const float* values, int count, uint16_t* halves);
  // Fills in one row's quants, scales and sums from its values.
  void (*quantize)(const Activations& input, int row);
  // `next`, if set, is what the thread reads next.
  void (*multiply)(const Product& product, RowRange weight_rows, const Activations& input, Scratch scratch,
                   const uint8_t* next);
  void (*attend)(const AttentionTask& task);
  void (*update)(const DeltaUpdate& update);
};

// Quants, and a scale and an offset for each 16 of them.
inline size_t panel_bytes(int width) { return size_t(kPanelRows) * round_up(width, kSpan) * 3 / 2; }

NTX_INLINE void store_output(const Product& product, int input_row, int weight_row, float value) {
  float& out = product.out[size_t(input_row) * product.out_stride + weight_row];
  if (product.scale != 1) value *= product.scale;
  if (product.bias) value += product.bias[weight_row];
  out = product.accumulate ? out + value : value;
}

extern const Kernels kReferenceKernels, kAvx2Kernels, kAvx512Kernels, kExactAvx2Kernels, kExactAvx512Kernels;

// Their twins, whose results for a row do not depend on the other rows.
const Kernels& exact_kernels(const Kernels& kernels);

// The sets that this CPU can run, fastest first.
std::vector<const Kernels*> usable_kernels();

void dequantize_row(WeightType type, const uint8_t* row, int width, float* out);

}  // namespace ntx::cpu
