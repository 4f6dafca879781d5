#include "experts/routes.h"

#include <cmath>

namespace ntx {

void choose_best(std::span<const float> logits, std::span<int> chosen) {
  const int count = int(chosen.size());
  for (int index = 0; index < int(logits.size()); ++index) {
    int rank = lesser(index, count);
    for (; rank > 0 && logits[index] > logits[chosen[rank - 1]]; --rank) {
      if (rank < count) chosen[rank] = chosen[rank - 1];
    }
    if (rank < count) chosen[rank] = index;
  }
}

void Routes::choose(const float* logits, int rows) {
  chosen_.resize(size_t(rows) * active_);
  weights_.resize(chosen_.size());
  counts_.assign(experts_, 0);
  next_place_.resize(experts_);
  placed_ = 0;
  for (int row = 0; row < rows; ++row) {
    const std::span own(logits + size_t(row) * experts_, experts_);
    const std::span chosen(&chosen_[row * active_], active_);
    float* weights = &weights_[row * active_];
    choose_best(own, chosen);
    float total = 0;
    for (const float logit : own) total += logit * 0;  // NaN is never chosen, and must still be noticed
    for (int i = 0; i < active_; ++i) total += weights[i] = std::exp(own[chosen[i]] - own[chosen[0]]);
    for (int i = 0; i < active_; ++i) weights[i] /= total, ++counts_[chosen[i]];
  }
}

RowRange Routes::place(int index) {
  next_place_[index] = placed_;
  placed_ += counts_[index];
  return {next_place_[index], counts_[index]};
}

void Routes::write(Choice* choices, int* rows) {
  for (size_t i = 0; i < chosen_.size(); ++i) {
    choices[i] = {next_place_[chosen_[i]]++, weights_[i]};
    rows[choices[i].place] = int(i) / active_;
  }
}

}  // namespace ntx
