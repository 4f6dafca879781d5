// Quantised weights times int8 activations.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "cpu/simd_codebook.h"
#include "cpu/simd_folding.h"
#include "cpu/simd_packed.h"
#include "cpu/simd_q4_k.h"
#include "cpu/simd_span.h"
#include "quant/formats.h"

namespace ntx::cpu {
namespace {

void quantize(const Activations& input, int row) {
  for (size_t at = size_t(row) * input.stride; at < size_t(row + 1) * input.stride; at += kGroup) {
    __m256 values[4], peak = _mm256_setzero_ps(), poison = peak;
    for (int i = 0; i < 4; ++i) {
      values[i] = _mm256_loadu_ps(input.values + at + 8 * i);
      peak = _mm256_max_ps(peak, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), values[i]));
      poison += values[i] * 0.0f;
    }
    // max() drops NaN, which must reach the logits to be noticed.
    const float scale = max_lanes(peak) / 127 + sum_lanes(poison);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    __m256i whole[4];
    for (int i = 0; i < 4; ++i) whole[i] = _mm256_cvtps_epi32(values[i] * inverse);
    const __m256i packed =
        _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(input.quants + at),
                        _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    const float low = sum_lanes(_mm256_cvtepi32_ps(_mm256_add_epi32(whole[0], whole[1])));
    const float high = sum_lanes(_mm256_cvtepi32_ps(_mm256_add_epi32(whole[2], whole[3])));
    input.scales[at / 32] = scale;
    input.sums_32[at / 32] = scale * (low + high);
    input.sums_16[at / 16] = scale * low;
    input.sums_16[at / 16 + 1] = scale * high;
  }
}

// Meanwhile it fetches as many bytes from `soon` on.
template <class F, int Tokens>
void dot_row(const uint8_t* row, const uint8_t* soon, const Activations& input, float (&out)[Tokens]) {
  constexpr int kParts = Span<F>::kParts, kGroupsAtOnce = kLanes / 8;
  constexpr int kChains = Tokens == 1 ? 2 : 1;  // of additions, which a single one would wait for
  Floats sums[Tokens][kChains] = {};
  __m256 offset_sums[Tokens] = {};  // with kExact, the whole sums: see multiply_panel
  uint8_t spare[Span<F>::kBytes];
  // Blocks are read well before they are used, since the way from their bytes to their quants is long.
  constexpr int kBatch = 8;
  CodedIfAny<F> coded[kBatch];

  for (int index = 0; index < input.stride / kSpan; ++index) {
    if constexpr (F::kCoded) {
      if (index % kBatch == 0) {
        for (int i = 0; i < lesser(kBatch, input.stride / kSpan - index); ++i)
          coded[i].read(row + (index + i) * F::kBytes);
      }
    }
    const Span<F> span(span_blocks<F>(row, index, input.width, spare));
    prefetch_span<F>(soon + index * Span<F>::kBytes);
    const auto at = [&](int token) { return size_t(token) * input.stride + size_t(index) * kSpan; };
    __m256i whole_dots[Tokens][kParts];
    if constexpr (kExact) {
      Ints quants[8 / kGroupsAtOnce];
      NTX_UNROLL for (int i = 0; i < 8 / kGroupsAtOnce; ++i) quants[i] =
          span.quants_from(i * kGroupsAtOnce, coded[index % kBatch]);
      NTX_UNROLL for (int token = 0; token < Tokens; ++token)
          span_dots<F::kBits>(quants, input.quants + at(token), whole_dots[token]);
    }
    NTX_UNROLL for (int part = 0; part < kParts; ++part) {
      __m256 scales[Tokens];
      NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
        const float* input_sums =
            kParts == 1 ? input.sums_32 + at(token) / 32 : input.sums_16 + at(token) / 16 + 8 * part;
        if (!Span<F>::kSigned)
          offset_sums[token] =
              _mm256_fmadd_ps(span.offsets[part], _mm256_loadu_ps(input_sums), offset_sums[token]);
        __m256 eight = _mm256_loadu_ps(input.scales + at(token) / 32);
        if constexpr (kParts == 2) {
          const int first = 4 * part;
          eight =
              _mm256_permutevar8x32_ps(eight, _mm256_setr_epi32(first, first, first + 1, first + 1, first + 2,
                                                                first + 2, first + 3, first + 3));
        }
        scales[token] = eight * span.scales[part];
        if constexpr (kExact)
          offset_sums[token] =
              _mm256_fmadd_ps(_mm256_cvtepi32_ps(whole_dots[token][part]), scales[token], offset_sums[token]);
      }
      NTX_UNROLL for (int step = 0; step < (kExact ? 0 : 8 / kParts); step += kGroupsAtOnce) {
        const int group = 8 / kParts * part + step;
        const Ints quants = span.quants_from(group, coded[index % kBatch]);
        NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
          DotSum<F::kBits, 1> dot;
          dot.add(0, quants, load_ints(input.quants + at(token) + group * kGroup));
          Floats& sum = sums[token][step / kGroupsAtOnce % kChains];
          sum = fused(dot.total(), spread<8 / kParts>(scales[token], step * kParts), sum);
        }
      }
    }
  }
  NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
    if constexpr (kExact) {
      out[token] = sum_in_order(offset_sums[token]);
    } else {
      if constexpr (kChains == 2) sums[token][0] += sums[token][1];
      out[token] = sum_lanes(sums[token][0]) + sum_lanes(offset_sums[token]);
    }
  }
}

// Inlined, its copies would compete for registers, and spill in their loops.
template <class F, int Tokens = kFewTokens>
[[gnu::noinline]] void multiply_by_row(const Product& product, RowRange weight_rows, const Activations& input,
                                       Scratch scratch, const uint8_t* next) {
  if constexpr (Tokens > 1) {
    if (input.rows < Tokens)
      return multiply_by_row<F, Tokens - 1>(product, weight_rows, input, scratch, next);
  }
  const size_t row_bytes = size_t(input.width) / F::kWeights * F::kBytes;
  const uint8_t* end = product.weights + (weight_rows.first + weight_rows.count) * row_bytes;
  const size_t distance = lesser(kPrefetchDistance, weight_rows.count * row_bytes);
  const auto each_row = [&](auto dot) {
    for (int row = weight_rows.first; row < weight_rows.first + weight_rows.count; ++row) {
      const uint8_t *weights = product.weights + row * row_bytes, *soon = weights + distance;
      float dots[Tokens];
      dot(weights, next && soon >= end ? next + (soon - end) : soon, dots);
      for (int token = 0; token < Tokens; ++token) store_output(product, token, row, dots[token]);
    }
  };
#ifdef __AVX512VNNI__
  if constexpr (std::is_same_v<F, format::Q4_K>) {
    LaneSpan* spans = reinterpret_cast<LaneSpan*>(scratch.bytes);
    if (!scratch.is_prepared) write_lane_spans(input, spans);
    each_row(
        [&](auto row, auto soon, auto& dots) { dot_lane_row(row, soon, spans, input.stride / kSpan, dots); });
  } else
#else
  if constexpr (HasPackedSpan<F>) {
    const Activations reordered = in_packed_order<F>(input, scratch);
    CodesIfAny<F> codes(product.weights + weight_rows.first * row_bytes, end);
    each_row([&](auto row, auto soon, auto& dots) { dot_packed_row<F>(row, soon, reordered, codes, dots); });
  } else
#endif
    each_row([&](auto row, auto soon, auto& dots) { dot_row<F>(row, soon, input, dots); });
}

// For several tokens, weights are unpacked once into a panel that has one weight row in each lane.
constexpr int kPanelVectors = 2;
constexpr int kPanelLanes = kPanelVectors * kLanes;
constexpr int kTokenTile = kRegisters == 32 ? 6 : 3;
static_assert(kPanelRows % kPanelLanes == 0);

template <int Parts>
struct PanelSpan {
  float quants[kSpan / 4][kPanelLanes];  // four bytes each
  float scales[8 * Parts][kPanelLanes];
  float offsets[8 * Parts][kPanelLanes];
};

// Lanes past `rows` repeat the last row.
template <class F>
void fill_panel(const uint8_t* weights, int rows, int width, PanelSpan<Span<F>::kParts>* panel) {
  const size_t row_bytes = size_t(width) / F::kWeights * F::kBytes;
  uint8_t spare[8][Span<F>::kBytes];
  for (int lane = 0; lane < kPanelLanes; lane += 8) {
    for (int index = 0; index < ceil_div(width, kSpan); ++index) {
      Span<F> spans[8];
      CodedIfAny<F> coded[8];
      for (int i = 0; i < 8; ++i) {
        const uint8_t* row = weights + lesser(lane + i, rows - 1) * row_bytes;
        spans[i] = Span<F>(span_blocks<F>(row, index, width, spare[i]));
        coded[i].read(spans[i].blocks);
        for (int line = 0; line < Span<F>::kBytes; line += 64) {
          __builtin_prefetch(spans[i].blocks + 8 * row_bytes + line, 0, 2);
        }
      }
      if constexpr (F::kCoded) {
        for (int group = 0; group < 8; group += kLanes / 8) {
          __m256 groups[8][kLanes / 8];
          NTX_UNROLL for (int i = 0; i < 8; ++i)
              store(reinterpret_cast<float*>(groups[i]), Floats(spans[i].quants_from(group, coded[i])));
          NTX_UNROLL for (int each = 0; each < kLanes / 8; ++each) {
            store_transposed(panel[index].quants + 8 * (group + each), lane,
                             [&](int i) { return groups[i][each]; });
          }
        }
      } else {
        for (int group = 0; group < 8; ++group) {
          store_transposed(panel[index].quants + 8 * group, lane,
                           [&](int i) { return _mm256_castsi256_ps(spans[i].quants(group)); });
        }
      }
      for (int part = 0; part < Span<F>::kParts; ++part) {
        store_transposed(panel[index].scales + 8 * part, lane, [&](int i) { return spans[i].scales[part]; });
        store_transposed(panel[index].offsets + 8 * part, lane,
                         [&](int i) { return spans[i].offsets[part]; });
      }
    }
  }
}

// With kExact, every eighth part of a row goes into one chain of sums, as it does in a lane of dot_row.
constexpr int kPanelChains = kExact ? 8 : 1;

template <int Parts, int Bits, int Tokens>
void multiply_panel(const PanelSpan<Parts>* panel, const Activations& input, int first_token, int chain,
                    float (*out)[kPanelLanes]) {
  constexpr int kPartWeights = kGroup / Parts;
  const size_t stride = input.stride;
  const int8_t* quants = input.quants + first_token * stride + chain * kPartWeights;
  const float* scales = input.scales + first_token * stride / kGroup;
  const float* input_sums =
      (Parts == 1 ? input.sums_32 : input.sums_16) + first_token * stride / kPartWeights;

  Floats sums[Tokens][kPanelVectors] = {};
  for (size_t part = chain; part < size_t(input.width / kPartWeights);
       part += kPanelChains, quants += kPanelChains * kPartWeights) {
    const PanelSpan<Parts>& span = panel[part / (8 * Parts)];
    const size_t local = part % (8 * Parts);
    const auto* weights = span.quants + local * (kPartWeights / 4);
    DotSum<Bits, kPartWeights / 4> dots[Tokens][kPanelVectors];
    NTX_UNROLL for (int step = 0; step < kPartWeights / 4; ++step) {
      NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
        const Ints four = splat_word(quants + token * stride + 4 * step);
        NTX_UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[token][v].add(
            step, load_ints(weights[step] + v * kLanes), four);
      }
    }
    NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
      const Floats scale = splat(scales[token * (stride / kGroup) + part / Parts]);
      const Floats input_sum = splat(input_sums[token * (stride / kPartWeights) + part]);
      NTX_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Floats& sum = sums[token][v];
        const auto add_offset = [&] {
          if (Bits < 8 || !kSignsWholeBytes)
            sum = fused(input_sum, load(span.offsets[local] + v * kLanes), sum);
        };
        if (kExact) add_offset();
        sum = fused(dots[token][v].total(), scale * load(span.scales[local] + v * kLanes), sum);
        if (!kExact) add_offset();
      }
    }
  }
  NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
    NTX_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      float* to = out[token] + v * kLanes;
      store(to, kExact && chain > 0 ? load(to) + sums[token][v] : sums[token][v]);
    }
  }
}

// Takes tokens in tiles of Tokens, then what is left in smaller ones.
template <int Parts, int Bits, int Tokens = kTokenTile>
void sweep_panel(const PanelSpan<Parts>* panel, const Product& product, RowRange weight_rows,
                 const Activations& input, int token = 0) {
  for (; token + Tokens <= input.rows; token += Tokens) {
    float out[Tokens][kPanelLanes];
    for (int chain = 0; chain < kPanelChains; ++chain)
      multiply_panel<Parts, Bits, Tokens>(panel, input, token, chain, out);
    for (int each = 0; each < Tokens; ++each) {
      for (int lane = 0; lane < weight_rows.count; ++lane) {
        store_output(product, token + each, weight_rows.first + lane, out[each][lane]);
      }
    }
  }
  if constexpr (Tokens > 1) {
    sweep_panel<Parts, Bits, (Tokens > 3 ? Tokens - 2 : Tokens - 1)>(panel, product, weight_rows, input,
                                                                     token);
  }
}

template <class F>
void multiply_quantized(const Product& product, RowRange weight_rows, const Activations& input,
                        Scratch scratch, const uint8_t* next) {
  const size_t row_bytes = size_t(input.width) / F::kWeights * F::kBytes;
  const int end = weight_rows.first + weight_rows.count;
  if (input.rows <= kFewTokens) return multiply_by_row<F>(product, weight_rows, input, scratch, next);
  constexpr int kParts = Span<F>::kParts;
  // Formats whose dot products are done alike share one copy of the code.
  constexpr int kBits = kRegisters == 32 ? 8 : greater(F::kBits, 4);
  auto* panel = reinterpret_cast<PanelSpan<kParts>*>(scratch.bytes);
  for (int row = weight_rows.first; row < end; row += kPanelLanes) {
    const RowRange rows{row, lesser(kPanelLanes, end - row)};
    fill_panel<F>(product.weights + row * row_bytes, rows.count, input.width, panel);
    sweep_panel<kParts, kBits>(panel, product, rows, input);
  }
}

}  // namespace
}  // namespace ntx::cpu
