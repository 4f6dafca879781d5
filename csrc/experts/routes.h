#pragma once

#include <span>
#include <vector>

#include "core/experts.h"

namespace ntx {

// The `chosen.size()` largest logits' indices, best first. Of equals, the earlier wins.
void choose_best(std::span<const float> logits, std::span<int> chosen);

// Which experts the rows of a pass chose in one layer. Nothing but the router has a say in it.
class Routes {
 public:
  explicit Routes(const Dimensions& dims) : experts_(dims.experts), active_(dims.active_experts) {}

  void choose(const float* logits, int rows);
  std::span<const int> counts() const { return counts_; }
  std::span<const int> chosen() const { return chosen_; }  // [row][choice]

  // Gives the expert the next places.
  RowRange place(int index);
  // Once all are placed: each row's choices, and each place's row.
  void write(Choice* choices, int* rows);

 private:
  const int experts_, active_;
  std::vector<int> chosen_, counts_, next_place_;
  std::vector<float> weights_;
  int placed_ = 0;
};

}  // namespace ntx
