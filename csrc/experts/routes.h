#pragma once

#include <span>
#include <vector>

#include "core/picks.h"

namespace ntx {

// Which experts the rows of a pass chose in one layer. Nothing but the router has a say in it.
class Routes {
 public:
  Routes(int experts, int active) : experts_(experts), active_(active), scores_(experts), ranks_(experts) {}

  // `bias`, if there is one, is added to the scores for choosing but not for weighing.
  void choose(const Routing& routing, const float* bias, const float* logits, int rows);
  // The same from what a device has picked.
  void take(const Pick* picks, int rows);
  // One row's best experts, best first. It does not disturb what choose() found.
  void select(const Routing& routing, const float* bias, const float* logits, std::span<int> chosen);
  std::span<const int> counts() const { return counts_; }
  std::span<const int> chosen() const { return chosen_; }  // [row][choice]
  // Replaces `experts` with each chosen one once, in rising order and numbered from `first`.
  void list_chosen(int first, std::vector<int>& experts) const;

  // Gives the expert the next places.
  RowRange place(int index);
  // Once all are placed: each row's choices, and each place's row.
  void write(Choice* choices, int* rows);

 private:
  void clear(int rows);

  const int experts_, active_;
  std::vector<int> chosen_, counts_, next_place_;
  std::vector<float> weights_;
  std::vector<float> scores_, ranks_;  // of the row in hand
  int placed_ = 0;
};

}  // namespace ntx
