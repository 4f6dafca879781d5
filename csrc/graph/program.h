// The transformer, as a list of operations on buffers. This is the one place that knows its structure.
#pragma once

#include "graph/schedule.h"

namespace ntx {

// Offsets in floats. Attention and the feed-forward network take turns, so their buffers overlap.
struct ActivationLayout {
  static constexpr size_t residual = 0;
  size_t logits, staging, qkv, attended, gate, up;
  size_t expert_outputs, router_logits, routes, end;  // of a mixture

  explicit ActivationLayout(const Dimensions& dims);
};

struct Program {
  struct Layer {
    Projection qkv;
    Attention attention;
    Projection attention_output, gate_up, down;  // the last two are empty in a mixture

    bool is_resident() const {
      return qkv.is_resident() && attention_output.is_resident() && gate_up.is_resident() &&
             down.is_resident();
    }
  };

  Program(const ModelLayout& layout, const Weights& weights, float* activations, const KvStore& kv_store,
          float cpu_share);

  std::vector<Layer> layers;
  Projection head;
  std::vector<Piece> round;  // what the streamer brings for each pass
};

}  // namespace ntx
