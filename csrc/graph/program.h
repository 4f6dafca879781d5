// A network's operations, bound to memory and to the tiers that their weights are in.
#pragma once

#include "graph/schedule.h"

namespace ntx {

struct Embedding {
  WeightType type;
  int width;
  float scale;
  float* out;
  int part = 0;  // of Pass::embeddings, which has one for the tokens and one for each Position
};

struct TableRows {
  Embedding embedding;
  int heads;
};

struct AttentionStep {
  Attention attention;
  const float* host_query_norm;
};

struct Program {
  using Step = std::variant<Embedding, TableRows, Projection, AttentionStep, Indexing, Pooling, Choosing,
                            RowWork, Convolution, DeltaRule, Keeping, Route, Experts, Combine>;

  Program(const ModelLayout& layout, const Sizes& sizes, const Weights& weights,
          const Activations& activations, uint8_t* journal, float cpu_share);

  std::span<const Step> embedding() const { return between(0, starts.front()); }
  std::span<const Step> layer(int index) const { return between(starts.at(index), starts.at(index + 1)); }
  std::span<const Step> head() const { return between(starts.back(), draft_start); }
  std::span<const Step> model() const { return between(0, draft_start); }
  std::span<const Step> draft() const { return between(draft_start, int(steps.size())); }
  // Whether they compute all their weights where those lie, and need nothing of the host.
  static bool is_resident(std::span<const Step> steps);
  static bool streams(std::span<const Step> steps);
  template <class... Kinds>
  static bool has(std::span<const Step> steps) {
    return std::ranges::any_of(steps,
                               [](const Step& step) { return (std::holds_alternative<Kinds>(step) || ...); });
  }

  std::vector<Step> steps;
  std::vector<int> starts;
  int draft_start;
  std::vector<Piece> round;  // what the streamer brings for each pass

 private:
  std::span<const Step> between(int first, int end) const {
    return std::span(steps).subspan(first, end - first);
  }
};

}  // namespace ntx
