// The plainest form of each kernel: what the tests compare with, and what a CPU without AVX2 runs.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/kernels.h"
#include "quant/group.h"

namespace ntx::cpu {
namespace {

void gate(const float* gate, const float* up, int count, Activation activation, bool clamped, float* out) {
  const auto [a, b] = activation.constants;
  for (int i = 0; i < count; ++i) {
    if (!activation.is_fused()) {
      out[i] = activation.formula == Formula::kGeluProduct     ? gelu(gate[i]) * up[i]
               : activation.formula == Formula::kCappedProduct ? capped_product(gate[i], up[i], a, b)
                                                               : limited_product(gate[i], up[i], a);
      continue;
    }
    const float x = clamped ? std::min(gate[i], kGateLimit) : gate[i];
    const float by = clamped ? std::clamp(up[i], -kGateLimit, kGateLimit) + 1 : up[i];
    out[i] = x / (1 + std::exp(clamped ? -kGateSlope * x : -x)) * by;
  }
}

void narrow(const float* values, int count, uint16_t* halves) {
  for (int i = 0; i < count; ++i) halves[i] = float_to_half(values[i]);
}

void multiply(const Product& product, RowRange weight_rows, const Activations& input, Scratch scratch,
              const uint8_t*) {
  const size_t row_bytes = block_shape(product.type).bytes_for(input.width);
  float* weights = reinterpret_cast<float*>(scratch.bytes);
  for (int row = weight_rows.first; row < weight_rows.first + weight_rows.count; ++row) {
    dequantize_row(product.type, product.weights + row * row_bytes, input.width, weights);
    for (int token = 0; token < input.rows; ++token) {
      const float* values = input.values + size_t(token) * input.stride;
      double sum = 0;
      for (int i = 0; i < input.width; ++i) sum += double(weights[i]) * values[i];
      store_output(product, token, row, float(sum));
    }
  }
}

// Calls visit(halves, slot) for each key, or value, that the query sees.
template <class Visit>
void visit_seen(const AttentionTask& task, int query, bool of_values, Visit visit) {
  std::array<uint16_t, kPageSize * kMaxHeadSize> spare;
  for (int first = task.first_slot(); first < task.slots(); first += kPageSize) {
    const uint16_t* tile = task.halves(first, of_values, spare.data(), narrow);
    for (int key = 0; key < kPageSize; ++key) {
      if (task.sees(query, first + key)) visit(tile + key * task.shape().head_size, first + key);
    }
  }
}

void attend(const AttentionTask& task) {
  const int size = task.shape().head_size;
  for (int query = 0; query < task.queries(); ++query) {
    std::vector<double> scores;
    double peak = -INFINITY, total = 0;
    visit_seen(task, query, false, [&](const uint16_t* key, int slot) {
      double dot = 0;
      for (int i = 0; i < size; ++i) dot += double(task.query(query)[i]) * half_to_float(key[i]);
      peak = std::max(peak, scores.emplace_back(dot * task.attention->scale + task.bias(query, slot)));
    });
    std::array<double, kMaxHeadSize> sum{};
    auto score = scores.begin();
    visit_seen(task, query, true, [&](const uint16_t* value, int) {
      const double weight = std::exp(*score++ - peak);
      total += weight;
      for (int i = 0; i < size; ++i) sum[i] += weight * half_to_float(value[i]);
    });
    total += task.sink_weight(query, float(peak));
    task.report_total(query, float(peak), float(total));
    for (int i = 0; i < size; ++i) task.out(query)[i] = float(sum[i] / total);
  }
}

}  // namespace

// It multiplies by the floats, so it has nothing to quantise.
const Kernels kReferenceKernels = {"reference", gate, narrow, nullptr, multiply, attend, update_matrix};

void dequantize_row(WeightType type, const uint8_t* row, int width, float* out) {
  with_format(type, [&]<class F>(F) {
    for (int group = 0; group < ceil_div(width, kGroup); ++group) dequantize_group<F>(row, group, width, out);
  });
}

}  // namespace ntx::cpu
