// Arithmetic within a row, written once for all back ends. A team of threads takes one part of one row:
// team.each(count, visit) shares out the indices, always alike, and team.sum(count, term) adds over them.
// team.set(out, count, value) is faster than `each`, since it may work out several values before it stores
// one. After team.wait(), each thread sees what the others wrote.
#pragma once

#include <initializer_list>

#include "base/numbers.h"
#include "core/pass.h"
#include "core/row_mixes.h"

namespace ntx {

// The usual approximation by tanh, written as a sigmoid.
constexpr float kGeluSlope = 1.5957691f, kGeluCube = 0.044715f;
NTX_INLINE float gelu(float x) { return x * sigmoid(kGeluSlope * (x + kGeluCube * x * x * x)); }

// By the error function, which Abramowitz and Stegun's formula 7.1.28 gives to within 3e-7.
NTX_INLINE float exact_gelu(float x) {
  const float t = fabsf(x) * 0.70710678f;
  const float high = 0.0001520143f + t * (0.0002765672f + t * 0.0000430638f);
  float tail = 1 / (1 + t * (0.0705230784f + t * (0.0422820123f + t * (0.0092705272f + t * high))));
  tail *= tail, tail *= tail, tail *= tail, tail *= tail;
  return 0.5f * (x + fabsf(x) * (1 - tail));
}

NTX_INLINE float capped_product(float gate, float up, float gate_cap, float up_cap) {
  return gate_cap * tanhf(gate / gate_cap) * sigmoid(gate) * up_cap * tanhf(up / up_cap);
}

// By comparing, which keeps NaN.
NTX_INLINE float limited_product(float gate, float up, float limit) {
  return silu(lesser(gate, limit)) * greater(lesser(up, limit), -limit);
}

struct Slice {
  float* data = nullptr;
  int row_stride = 0, part_stride = 0, count = 0;

  NTX_INLINE float* at(int row, int part) const {
    return data + size_t(row) * row_stride + part * part_stride;
  }
};

// ntx/blocks/operations.py says what each one does with which operands.
enum class Formula {
  kCopy,
  kNorm,
  kSigmoidGate,
  kNormAndSiluGate,
  kNormAndSigmoidGate,
  kLearnedGate,
  kMix,
  kInject,
  kKeyedGate,
  kClear,
  kPlainNorm,
  kAddNorm,
  kSiluProduct,
  kGeluProduct,
  kCap,
  kTimes,
  kAdd,
  kLayerNorm,
  kExactGelu,
  kCappedProduct,
  kLimitedProduct,
  kSquaredRelu,
  kClip,
  kRotate,
  kDepthMix,
  kMessageGate,
  kSkipGateNorm,
  kDecay,
  kStreamWeights,
  kGather,
  kSpread,
  kRootSoftplus,
};

struct RowWork {
  static constexpr int kMostOperands = 8;

  Formula formula;
  int parts;
  float epsilon;
  Slice operands[kMostOperands];
  float constants[2] = {};
  bool logit_rows_only = false;
  bool takes_token = false;  // as x
  int rotation = -1;         // if set, x is a row's rotations from this one on, each a cosine and a sine

  // `all` has so many rotations for each row of the pass.
  RowWork in_pass(const Rotation* all, int of_row, const float* tokens) const {
    RowWork work = *this;
    if (takes_token) work.operands[1] = {const_cast<float*>(tokens), 1, 0, 1};
    if (rotation >= 0) work.operands[1] = {const_cast<float*>(&all[rotation].cos), 2 * of_row, 0, 1};
    return work;
  }

  // Whether it is one of the activations that take a gate and an up.
  bool is_gating() const {
    using enum Formula;
    return formula == kSiluProduct || formula == kGeluProduct || formula == kCappedProduct ||
           formula == kLimitedProduct;
  }

  // Whether several teams may share a part, since it takes no sum.
  bool can_spread() const {
    using enum Formula;
    for (const Formula each : {kCopy, kSigmoidGate, kMix, kInject, kClear, kSiluProduct, kGeluProduct, kCap,
                               kAdd, kCappedProduct, kLimitedProduct, kSquaredRelu, kGather, kSpread}) {
      if (formula == each) return true;
    }
    return false;
  }

  // Whether the operands are those that the formula takes.
  bool is_whole() const {
    const auto like = [&](int model, std::initializer_list<int> others) {
      for (const int other : others) {
        if (operands[other].count != operands[model].count) return false;
      }
      return operands[model].count > 0;
    };
    switch (formula) {
      case Formula::kCopy:
      case Formula::kSigmoidGate:
      case Formula::kPlainNorm:
      case Formula::kSquaredRelu:
      case Formula::kAdd:
      case Formula::kExactGelu:
        return like(0, {1});
      case Formula::kClear:
        return like(0, {});
      case Formula::kCap:
        return like(0, {}) && epsilon > 0;
      case Formula::kTimes:
        return like(0, {}) && (operands[1].count == 1 || rotation >= 0);
      case Formula::kAddNorm:
      case Formula::kSiluProduct:
      case Formula::kGeluProduct:
      case Formula::kNorm:
      case Formula::kCappedProduct:
      case Formula::kLimitedProduct:
      case Formula::kLayerNorm:
      case Formula::kNormAndSiluGate:
      case Formula::kNormAndSigmoidGate:
        return like(0, {1, 2});
      case Formula::kLearnedGate:
        return like(0, {}) && like(1, {2}) && (!operands[3].data || like(1, {3}));
      case Formula::kMix:
        return like(0, {1}) && like(2, {3}) && operands[2].count % operands[0].count == 0 && parts == 1;
      case Formula::kInject:
        return like(0, {1}) && operands[2].count == 1;
      case Formula::kKeyedGate:
        return like(0, {1, 2, 3, 4, 5, 6});
      case Formula::kClip:
        return like(0, {}) && (!operands[1].data || like(0, {1}));
      case Formula::kRotate:
        return like(0, {}) && rotation >= 0;
      case Formula::kDepthMix:
        return like(0, {1, 2}) && operands[3].count % operands[0].count == 0;
      case Formula::kMessageGate:
        return like(0, {1, 2, 3, 4});
      case Formula::kSkipGateNorm:
        return like(0, {1, 2, 3}) && like(4, {}) && operands[0].count % operands[4].count == 0;
      case Formula::kDecay:
        return like(0, {1}) && operands[2].count == 1;
      case Formula::kStreamWeights:
        return like(0, {3}) && like(1, {}) &&
               operands[0].count == (operands[2].count == 3 ? kStreamWeights : kStreams) && like(2, {});
      case Formula::kGather:
        return like(0, {}) && operands[1].count == kStreams * operands[0].count &&
               (!operands[2].data || operands[2].count == kStreams) && (!operands[3].data || like(0, {3}));
      case Formula::kSpread:
        return like(1, {}) && operands[0].count == kStreams * operands[1].count &&
               operands[2].count == kStreamWeights;
      case Formula::kRootSoftplus:
        return like(0, {}) && operands[2].count == 0;  // only a mixture gives it a table
    }
    return false;
  }

  template <class Team>
  NTX_INLINE void run(Team& team, int row, int part) const {
    const auto at = [&](int index) { return operands[index].at(row, part); };
    const auto inverse_rms = [&](const float* values, int count) {
      return 1 /
             sqrtf(team.sum(count, [&](int i) { return values[i] * values[i]; }) / float(count) + epsilon);
    };
    float *const out = at(0), *const x = at(1), *const y = at(2), *const z = at(3);
    const int count = operands[0].count;
    const float a = constants[0], b = constants[1];
    switch (formula) {
      case Formula::kCopy:
        return team.set(out, count, [&](int i) { return x[i]; });
      case Formula::kSigmoidGate:
        return team.set(out, count, [&](int i) { return out[i] * sigmoid(x[i]); });
      case Formula::kNorm: {
        const float scale = inverse_rms(x, count);
        return team.set(out, count, [&](int i) { return x[i] * scale * y[i]; });
      }
      case Formula::kNormAndSiluGate:
      case Formula::kNormAndSigmoidGate: {
        const float scale = inverse_rms(out, count);
        const bool plain = formula == Formula::kNormAndSigmoidGate;
        return team.set(out, count,
                        [&](int i) { return out[i] * (scale * y[i] * (plain ? 1 : x[i]) * sigmoid(x[i])); });
      }
      case Formula::kLearnedGate: {
        const int width = operands[1].count;
        const float dot = team.sum(width, [&](int i) { return x[i] * y[i] * (z ? z[i] : 1); });
        const float gate = sigmoid(z ? dot * inverse_rms(x, width) : dot);
        return team.set(out, count, [&](int i) { return out[i] * gate; });
      }
      case Formula::kMix:
        team.set(out, count, [&](int i) {
          float sum = 0;
          const int total = operands[2].count;
          if (total == kStreams * count) {  // known, so that the loads go out together
            NTX_UNROLL for (int from = 0; from < kStreams; ++from) sum +=
                y[from * count + i] * sigmoid(z[from * count + i]);
          } else {
            for (int from = i; from < total; from += count) sum += y[from] * sigmoid(z[from]);
          }
          return sum;
        });
        return team.set(x, count, [](int) { return 0.0f; });
      case Formula::kInject: {
        const float weight = 2 * sigmoid(*y);
        return team.set(out, count, [&](int i) { return out[i] + weight * x[i]; });
      }
      case Formula::kClear:
        return team.set(out, count, [](int) { return 0.0f; });
      case Formula::kPlainNorm: {
        const float scale = inverse_rms(x, count);
        return team.set(out, count, [&](int i) { return x[i] * scale; });
      }
      case Formula::kAddNorm: {
        const float scale = inverse_rms(x, count);
        return team.set(out, count, [&](int i) { return out[i] + x[i] * scale * y[i]; });
      }
      case Formula::kSiluProduct:
        return team.set(out, count, [&](int i) { return silu(x[i]) * y[i]; });
      case Formula::kGeluProduct:
        return team.set(out, count, [&](int i) { return gelu(x[i]) * y[i]; });
      case Formula::kCap:
        return team.set(out, count, [&](int i) { return epsilon * tanhf(out[i] / epsilon); });
      case Formula::kTimes: {
        const float factor = *x;
        return team.set(out, count, [&](int i) { return out[i] * factor; });
      }
      case Formula::kAdd:
        return team.set(out, count, [&](int i) { return out[i] + x[i]; });
      case Formula::kLayerNorm: {
        const float mean = team.sum(count, [&](int i) { return out[i]; }) / float(count);
        team.set(out, count, [&](int i) { return out[i] - mean; });
        const float scale = inverse_rms(out, count);
        return team.set(out, count, [&](int i) { return out[i] * scale * x[i] + y[i]; });
      }
      case Formula::kExactGelu:
        return team.set(out, count, [&](int i) { return exact_gelu(x[i]); });
      case Formula::kCappedProduct:
        return team.set(out, count, [&](int i) { return capped_product(x[i], y[i], a, b); });
      case Formula::kLimitedProduct:
        return team.set(out, count, [&](int i) { return limited_product(x[i], y[i], a); });
      case Formula::kSquaredRelu:
        return team.set(out, count, [&](int i) { return squared_relu(x[i]); });
      case Formula::kClip: {
        if (x) team.set(out, count, [&](int i) { return out[i] * x[i]; });
        const float length = sqrtf(team.sum(count, [&](int i) { return out[i] * out[i]; }));
        const float factor = lesser(a / (length + epsilon), 1.0f);
        return team.set(out, count, [&](int i) { return out[i] * factor; });
      }
      case Formula::kRotate:
        return team.each(count / 2, [&](int i) {
          const float first = out[2 * i], second = out[2 * i + 1], cos = x[2 * i], sin = x[2 * i + 1];
          out[2 * i] = first * cos - second * sin, out[2 * i + 1] = first * sin + second * cos;
        });
      case Formula::kDepthMix:
        return mix_over_depth(team, count, epsilon, y, z, operands[3].count / count, x, out);
      case Formula::kMessageGate: {
        const float* forget = at(4);
        return team.set(out, count,
                        [&](int i) { return (1 - tanhf(forget[i])) * x[i] + tanhf(z[i]) * y[i]; });
      }
      case Formula::kSkipGateNorm: {
        const float* skips = at(4);
        const int head_size = count / operands[4].count;
        team.set(out, count, [&](int i) { return (out[i] + skips[i / head_size] * x[i]) * silu(y[i]); });
        const float scale = inverse_rms(out, count);
        return team.set(out, count, [&](int i) { return out[i] * (scale * z[i]); });
      }
      case Formula::kDecay:
        return team.each(count, [&](int i) {
          const float gate = out[i] + x[i];
          out[i] = expf(a < 0 ? a * sigmoid(-*y * gate) : *y * softplus(gate));
        });
      case Formula::kStreamWeights: {
        const float scale = inverse_rms(x, operands[1].count);
        return team.each(1, [&](int) { weigh_streams(out, count, scale, y, z, a, int(b)); });
      }
      case Formula::kGather:
        return team.each(count, [&](int i) {
          float sum = 0;
          for (int from = 0; from < kStreams; ++from)
            sum += (y ? y[from] : 1.0f / kStreams) * x[from * count + i];
          out[i] = sum;
          if (z) z[i] = 0;
        });
      case Formula::kSpread:
        return team.each(count / kStreams,
                         [&](int i) { spread_over_streams(out + i, count / kStreams, x[i], y); });
      case Formula::kRootSoftplus:
        return team.each(count, [&](int i) {
          const int listed = operands[2].count;
          int times = listed == 0;
          for (int j = 0; j < listed; ++j) times += y[size_t(*x) * listed + j] == float(i);
          out[i] = sqrtf(softplus(out[i])) * float(times);
        });
      case Formula::kKeyedGate: {
        const float *stream_norm = at(4), *key_norm = at(5), *out_norm = at(6);
        const float dot = team.sum(count, [&](int i) { return x[i] * stream_norm[i] * y[i] * key_norm[i]; });
        const float score = dot * inverse_rms(x, count) * inverse_rms(y, count) / sqrtf(float(count));
        const float gate = sigmoid(copysignf(sqrtf(greater(fabsf(score), 1e-6f)), score));
        const float squares = team.sum(count, [&](int i) { return z[i] * z[i]; }) * gate * gate;
        const float scale = gate / sqrtf(squares / float(count) + epsilon);
        return team.each(count, [&](int i) { x[i] += gate * z[i], out[i] = scale * z[i] * out_norm[i]; });
      }
    }
  }
};

}  // namespace ntx
