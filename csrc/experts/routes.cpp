#include "experts/routes.h"

#include <algorithm>
#include <cmath>

namespace ntx {
namespace {

// The `chosen.size()` largest values' indices, best first. Of equals, the earlier wins.
void choose_best(std::span<const float> values, std::span<int> chosen) {
  const int count = int(chosen.size());
  for (int index = 0; index < int(values.size()); ++index) {
    int rank = lesser(index, count);
    for (; rank > 0 && values[index] > values[chosen[rank - 1]]; --rank) {
      if (rank < count) chosen[rank] = chosen[rank - 1];
    }
    if (rank < count) chosen[rank] = index;
  }
}

void drop_weak_groups(const Routing& routing, std::span<float> ranks) {
  const size_t size = ranks.size() / routing.groups;
  std::vector<float> worths(routing.groups);
  std::vector<int> best(lesser<size_t>(2, size)), order(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    choose_best(ranks.subspan(group * size, size), best);
    for (const int index : best) worths[group] += ranks[group * size + index];
  }
  choose_best(worths, order);
  for (const int group : std::span(order).subspan(routing.kept_groups))
    std::ranges::fill(ranks.subspan(group * size, size), -INFINITY);
}

}  // namespace

void Routes::select(const Routing& routing, const float* bias, const float* logits, std::span<int> chosen) {
  if (routing.logits_suffice(bias)) return choose_best({logits, size_t(experts_)}, chosen);
  if (routing.softplus) {
    std::copy_n(logits, experts_, scores_.begin());
  } else if (routing.sigmoid) {
    for (int i = 0; i < experts_; ++i) scores_[i] = 1 / (1 + std::exp(-logits[i]));
  } else {
    const float peak = *std::max_element(logits, logits + experts_);
    float total = 0;
    for (int i = 0; i < experts_; ++i) total += scores_[i] = std::exp(logits[i] - peak);
    for (float& score : scores_) score /= total;
  }
  for (int i = 0; i < experts_; ++i) ranks_[i] = scores_[i] + (bias ? bias[i] : 0);
  if (routing.kept_groups < routing.groups) drop_weak_groups(routing, ranks_);
  choose_best(ranks_, chosen);
}

void Routes::clear(int rows) {
  chosen_.resize(size_t(rows) * active_);
  weights_.resize(chosen_.size());
  counts_.assign(experts_, 0);
  next_place_.resize(experts_);
  placed_ = 0;
}

void Routes::take(const Pick* picks, int rows) {
  clear(rows);
  for (size_t i = 0; i < chosen_.size(); ++i) {
    ++counts_.at(chosen_[i] = picks[i].expert);
    weights_[i] = picks[i].weight;
  }
}

void Routes::choose(const Routing& routing, const float* bias, const float* logits, int rows) {
  clear(rows);
  for (int row = 0; row < rows; ++row) {
    const std::span own(logits + size_t(row) * experts_, experts_);
    const std::span chosen(&chosen_[row * active_], active_);
    float* weights = &weights_[row * active_];
    select(routing, bias, own.data(), chosen);
    float total = 0;
    for (const float logit : own) total += logit * 0;  // NaN is never chosen, and must still be noticed
    for (int i = 0; i < active_; ++i) {
      weights[i] =
          routing.logits_suffice(bias) ? std::exp(own[chosen[i]] - own[chosen[0]]) : scores_[chosen[i]];
      if (routing.normalised) total += weights[i];
      ++counts_[chosen[i]];
    }
    total += routing.normalised ? 1e-20f : 1;  // sigmoids can all be zero
    for (int i = 0; i < active_; ++i) weights[i] = weights[i] / total * routing.scale;
  }
}

void Routes::list_chosen(int first, std::vector<int>& experts) const {
  experts.clear();
  for (int index = 0; index < experts_; ++index) {
    if (counts_[index] > 0) experts.push_back(first + index);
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
