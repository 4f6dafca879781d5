#pragma once

#include "experts/cache.h"
#include "experts/routes.h"

namespace ntx {

// A routed layer, as the host needs to know it.
struct HostLayer {
  ExpertWork on_cpu;
  int first_expert;
  Routing routing;
  const float* selection_bias;
};

// From one router's logits to the next one's, so that each can be a Transfer.
inline size_t router_stride(int rows, int experts) { return round_up(size_t(rows) * experts, 4); }

// Reads the experts that later layers' routers would choose from an earlier layer's input, for one row.
class Guesser {
 public:
  Guesser(const ExpertLayout& layout, ExpertCache& cache)
      : layout_(layout), cache_(cache), routes_(layout.experts, layout.active) {}

  // `logits` are those of each of the layers in turn.
  void read(std::span<const HostLayer> layers, const float* logits);
  // For the first of those layers, the likeliest first.
  std::span<const int> nearest() const { return std::span(guesses_).first(layout_.options.predicted); }

 private:
  const ExpertLayout& layout_;
  ExpertCache& cache_;
  Routes routes_;
  std::vector<int> guesses_;  // [layer][rank], each within its layer
};

}  // namespace ntx
