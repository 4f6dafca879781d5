// The CPU's kernels, once for each instruction set. One thread runs a kernel; cpu/executor.cpp deals them
// out.
#pragma once

#include <string>
#include <vector>

#include "core/backend.h"

namespace ntx::cpu {

constexpr int kSpan = 256;      // quantised activations are padded with zeros to a multiple of this
constexpr int kPanelRows = 32;  // weight rows that are unpacked together
constexpr int kFewTokens = 4;   // too few to repay that
constexpr int kQueryTile = 32;  // an attention task covers at most this many (row, head) pairs
constexpr int kMaxHeadSize = 256;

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
};

// Consecutive query heads of one KV head, for some rows of one sequence.
struct AttentionTask {
  const Dimensions* dims;
  const RowView* rows;  // of the whole pass
  const int* pages;
  const uint32_t* masks;
  const Attention* tensors;
  RowRange range;
  int first_head, heads;

  NTX_INLINE int queries() const { return range.count * heads; }
  NTX_INLINE const RowView& view(int query) const { return rows[range.first + query / heads]; }
  NTX_INLINE const float* query(int query) const { return tensors->qkv + at(query, dims->qkv_width()); }
  NTX_INLINE float* out(int query) const { return tensors->out + at(query, dims->query_width()); }
  NTX_INLINE int slots() const { return rows[range.first + range.count - 1].slot + 1; }
  NTX_INLINE bool sees(int query, int slot) const {
    return slot >= tensors->first_slot(view(query)) && view(query).sees(slot, masks);
  }
  // No query sees a page before the one that starts here.
  NTX_INLINE int first_slot() const {
    int first = slots();
    for (int row = 0; row < range.count; ++row)
      first = lesser(first, tensors->first_slot(rows[range.first + row]));
    return first / kPageSize * kPageSize;
  }
  // What the query's sink adds to a softmax whose peak weighs 1.
  NTX_INLINE float sink_weight(int query, float peak) const {
    return tensors->sinks ? __builtin_expf(tensors->sinks[first_head + query % heads] - peak) : 0;
  }
  NTX_INLINE size_t cache_offset(int slot) const {
    const int page = pages[rows[range.first].table + slot / kPageSize];
    return dims->cache_offset(page, first_head / dims->heads_per_kv(), slot);
  }

 private:
  NTX_INLINE size_t at(int query, int row_width) const {
    return size_t(range.first + query / heads) * row_width + (first_head + query % heads) * dims->head_size;
  }
};

struct Kernels {
  const char* name;
  void (*gate)(const float* gate, const float* up, int count, bool clamped, float* out);
  void (*narrow)(const float* values, int count, uint16_t* halves);
  // Fills in one row's quants, scales and sums from its values.
  void (*quantize)(const Activations& input, int row);
  // `scratch` holds panel_bytes(input.width), aligned to 64.
  void (*multiply)(const Product& product, RowRange weight_rows, const Activations& input, uint8_t* scratch);
  void (*attend)(const AttentionTask& task);
};

// Quants, and a scale and an offset for each 16 of them.
inline size_t panel_bytes(int width) { return size_t(kPanelRows) * round_up(width, kSpan) * 3 / 2; }

NTX_INLINE void store_output(const Product& product, int input_row, int weight_row, float value) {
  float& out = product.out[size_t(input_row) * product.out_stride + weight_row];
  if (product.bias) value += product.bias[weight_row];
  out = product.accumulate ? out + value : value;
}

extern const Kernels kReferenceKernels, kAvx2Kernels, kAvx512Kernels;

// The sets that this CPU can run, fastest first.
std::vector<const Kernels*> usable_kernels();

void dequantize_row(WeightType type, const uint8_t* row, int width, float* out);

}  // namespace ntx::cpu
