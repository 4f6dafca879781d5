// The activations of feed-forward networks. core/rowwise.h has them for one value at a time.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace ntx::cpu {
namespace {

// These keep NaN.
NTX_INLINE Floats at_most(float limit, Floats x) { return -maximum(splat(-limit), -x); }
NTX_INLINE Floats within(float limit, Floats x) { return maximum(splat(-limit), at_most(limit, x)); }

NTX_INLINE Floats times_sigmoid(Floats factor, Floats x) { return factor / (splat(1) + exponential(-x)); }

// cap * tanh(x / cap). Near zero the quotient cancels, so there it is a series.
NTX_INLINE Floats capped(float cap, Floats x) {
  const Floats t = x / cap, square = t * t;
  const Floats series = x * fused(square, fused(square, splat(2.0f / 15), splat(-1.0f / 3)), splat(1));
  return square < splat(1.0f / 64) ? series : times_sigmoid(splat(2 * cap), t + t) - cap;
}

void gate(const float* gate, const float* up, int count, Activation activation, bool clamped, float* out) {
  const auto apply = [&](auto gated) {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store(out + i, gated(load(gate + i), load(up + i)));
    for (; i < count; ++i) out[i] = gated(splat(gate[i]), splat(up[i]))[0];
  };
  const float a = activation.constants[0], b = activation.constants[1];
  if (activation.formula == Formula::kGeluProduct) {
    apply([](Floats x, Floats by) {
      return times_sigmoid(x, kGeluSlope * fused(kGeluCube * x, x * x, x)) * by;
    });
  } else if (activation.formula == Formula::kCappedProduct) {
    apply([&](Floats x, Floats by) { return times_sigmoid(capped(a, x), x) * capped(b, by); });
  } else if (activation.formula == Formula::kLimitedProduct) {
    apply([&](Floats x, Floats by) { return times_sigmoid(at_most(a, x), at_most(a, x)) * within(a, by); });
  } else if (clamped) {
    apply([](Floats x, Floats by) {
      x = at_most(kGateLimit, x);
      return times_sigmoid(x, x * kGateSlope) * (within(kGateLimit, by) + 1);
    });
  } else {
    apply([](Floats x, Floats by) { return times_sigmoid(x, x) * by; });
  }
}

}  // namespace
}  // namespace ntx::cpu
