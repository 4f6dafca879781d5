// F32, F16 and BF16 weights times float activations, and the gate.
#pragma once

#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "quant/formats.h"

namespace ntx::cpu {
namespace {

void narrow(const float* values, int count, uint16_t* halves) {
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    const __m128i eight = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(halves + i), eight);
  }
  for (; i < count; ++i) halves[i] = float_to_half(values[i]);
}

template <class F>
NTX_INLINE Floats load_weights(const uint8_t* from) {
  if constexpr (std::is_same_v<F, format::F16>) return load_halves(from);
  if constexpr (std::is_same_v<F, format::BF16>) return load_bfloats(from);
  return load(reinterpret_cast<const float*>(from));
}

constexpr int kFloatRows = 4;

// Rows past `rows.count` repeat the last one and are dropped.
template <class F, int Tokens>
void multiply_float_tile(const Product& product, RowRange rows, const Activations& input, int first_token) {
  const uint8_t* weights[kFloatRows];
  for (int row = 0; row < kFloatRows; ++row) {
    weights[row] =
        product.weights + size_t(rows.first + lesser(row, rows.count - 1)) * input.width * F::kBytes;
  }
  const float* values = input.values + size_t(first_token) * input.stride;
  const int whole = input.width / kLanes * kLanes;

  Floats sums[Tokens][kFloatRows] = {};
  for (int i = 0; i < whole; i += kLanes) {
    NTX_UNROLL for (int row = 0; row < kFloatRows; ++row) {
      const Floats weight = load_weights<F>(weights[row] + i * F::kBytes);
      NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
        sums[token][row] = fused(weight, load(values + token * input.stride + i), sums[token][row]);
      }
    }
  }
  float totals[Tokens][kFloatRows];
  NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
    NTX_UNROLL for (int row = 0; row < kFloatRows; ++row) totals[token][row] = sum_lanes(sums[token][row]);
  }
  for (int token = 0; token < Tokens; ++token) {
    for (int row = 0; row < rows.count; ++row) {
      float total = totals[token][row];
      for (int i = whole; i < input.width; ++i) {
        total += F::value(weights[row] + i * F::kBytes) * values[token * input.stride + i];
      }
      store_output(product, first_token + token, rows.first + row, total);
    }
  }
}

template <class F>
void multiply_floating(const Product& product, RowRange weight_rows, const Activations& input) {
  constexpr int kTokens = kRegisters == 32 ? 5 : 3;
  const int end = weight_rows.first + weight_rows.count;
  for (int token = 0; token < input.rows;) {
    const bool full = token + kTokens <= input.rows;
    for (int row = weight_rows.first; row < end; row += kFloatRows) {
      const RowRange rows{row, lesser(kFloatRows, end - row)};
      (full ? multiply_float_tile<F, kTokens> : multiply_float_tile<F, 1>)(product, rows, input, token);
    }
    token += full ? kTokens : 1;
  }
}

}  // namespace
}  // namespace ntx::cpu
