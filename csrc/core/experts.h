// The work of a mixture's layer, as every back end sees it.
//
// Each row chooses some experts. Every such choice gets a place, and the places of one expert are adjacent.
#pragma once

#include <atomic>

#include "core/pass.h"
#include "core/rowwise.h"
#include "quant/type.h"

namespace ntx {

// A clamped gate: g * sigmoid(kGateSlope * g) * (u + 1), with g at most kGateLimit, and u within it.
constexpr float kGateLimit = 7, kGateSlope = 1.702f;

struct Router {
  const float* norm = nullptr;
  const float* weights = nullptr;  // [expert][width]
  const float* bias = nullptr;
  float* logits = nullptr;  // [row][expert]
  float norm_epsilon = 0;
};
constexpr int kMaxRouters = 4;  // a layer's own, and later ones' as predictions

struct alignas(8) Choice {
  int place;
  float weight;
};

enum ExpertPart { kGate, kUp, kDown, kExpertParts };

// What turns an expert's gate and up into the input of its down matrix.
struct Activation {
  Formula formula = Formula::kSiluProduct;
  float constants[2] = {};

  bool is_fused() const { return formula == Formula::kSiluProduct; }  // into the product
  // Or else an expert has no kUp, and its first matrix stands in the gate's place.
  bool is_gated() const { return formula != Formula::kSquaredRelu; }
};

struct ExpertJob {
  const uint8_t* weights[kExpertParts];
  const float* biases[kExpertParts];
  RowRange places;
  float scales[kExpertParts] = {1, 1, 1};
};

// To expand is to multiply by gate and up. To contract is to gate those, and multiply by down.
struct ExpertWork {
  WeightType types[kExpertParts];
  int width, ffn_width;
  bool clamped;
  const float* values;  // [row][width]
  const float* norm;
  float norm_epsilon;
  const int* rows;               // of each place, where the executor can read it
  const int* host_rows;          // the same for the caller's thread
  float* outputs[kExpertParts];  // [place][ffn_width], twice, and [place][width]
  Activation activation = {};

  // For a GPU, unless that is fused: leaves the down matrices' input in the gates' place, with a row for each
  // place from `first`.
  RowWork gating(int first) const {
    const auto of = [&](ExpertPart part) {
      return Slice{outputs[part] + size_t(first) * ffn_width, ffn_width, 0, ffn_width};
    };
    return {activation.formula,
            1,
            0,
            {of(kGate), of(kGate), of(kUp)},
            {activation.constants[0], activation.constants[1]}};
  }
};

// Each row's weighted outputs are added to its values, in the order of its choices.
struct Combination {
  const Choice* choices;  // [row][active]
  const float* outputs;   // [place][width]
  float* values;
  int width, active;
};

// Both ends are 16-byte aligned, and have room for whole multiples of that.
struct Transfer {
  void* to;
  const void* from;
  size_t bytes;
};
constexpr int kMaxTransfers = 3;

// A word in pinned memory, and the value that says "ready".
struct Flag {
  uint32_t* word = nullptr;
  uint32_t ticket = 0;

  bool raised() const { return std::atomic_ref(*word).load(std::memory_order_acquire) == ticket; }
};

}  // namespace ntx
