#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "experts/layout.h"

namespace ntx {

// How well one figure has foretold another lately, from 0 to 1: the slope of a fading regression.
class Trust {
 public:
  struct Evidence {
    float products = 0, squares = 0;

    void add(float forecast, float outcome) {
      products += forecast * outcome, squares += forecast * forecast;
    }
  };

  explicit Trust(float at_first) : value_(at_first) {}

  float value() const { return value_; }
  void observe(const Evidence& evidence, float memory) {
    products_ = memory * products_ + evidence.products, squares_ = memory * squares_ + evidence.squares;
    if (squares_ > kLeastEvidence) value_ = std::clamp(products_ / squares_, 0.0f, 1.0f);
  }

 private:
  static constexpr float kLeastEvidence = 1e-9f;

  float value_, products_ = 0, squares_ = 0;
};

// How likely later rows are to choose each expert, from how often it was chosen lately and in the long run.
// Experts are numbered through all layers.
class ExpertUsage {
 public:
  explicit ExpertUsage(const ExpertLayout& layout)
      : experts_(layout.experts),
        mean_(float(layout.active) / float(experts_)),
        runs_(layout.runs),
        rows_(layout.layers.size(), layout.options.usage.empty() ? 0 : layout.options.usage_rows),
        lasting_(layout.options.usage) {
    lasting_.resize(layout.layers.size() * experts_, mean_);
    recent_ = topical_ = lasting_;
  }

  // `counts` are how many of the rows chose each of the layer's experts.
  void observe(int layer, std::span<const int> counts, int rows) {
    const float memory = float(lesser(rows_[layer] + kPriorRows, kLastingRows));
    const auto step = [&](float span) { return 1 - std::pow(1 - 1 / span, float(rows)); };
    if (rows <= kMostJudgedRows) judge_forecasts(layer, counts, rows);
    move_towards(lasting_, layer, counts, rows, float(rows) / (memory + float(rows)));
    move_towards(topical_, layer, counts, rows, step(kTopicalRows));
    move_towards(recent_, layer, counts, rows, step(kRecentRows));
    rows_[layer] += rows;
  }

  // For the next row: in one run of its layer, and in any.
  float share(int expert) const {
    return lasting_[expert] + recency_trust_.value() * (recent_[expert] - lasting_[expert]);
  }
  float chance(int expert) const { return lesser(1.0f, runs(expert) * share(expert)); }
  // For as many rows as it takes to repay a move. Where the past foretells nothing, all experts have the
  // same.
  float outlook(int expert) const {
    const float trend = kTopicalWeight * topic_trust_.value() * (topical_[expert] - lasting_[expert]);
    return runs(expert) * (mean_ + skew_trust_.value() * (lasting_[expert] - mean_ + trend));
  }
  const std::vector<float>& lasting() const { return lasting_; }
  int64_t rows() const { return rows_[0]; }

 private:
  static constexpr float kRecentRows = 8;
  static constexpr float kTopicalRows = 32, kTopicalWeight = 0.5f, kTrustPasses = 100;
  static constexpr float kFloor = 1e-9f;  // keeps an unused expert out of the slow, subnormal floats
  static constexpr int64_t kPriorRows = 16, kLastingRows = 4096, kMostJudgedRows = 64;

  // A layer that runs several times in a pass has so many chances to need an expert.
  float runs(int expert) const { return float(runs_[expert / experts_]); }

  void move_towards(std::vector<float>& averages, int layer, std::span<const int> counts, int rows,
                    float step) {
    float* own = &averages[layer * experts_];
    const float each = step / float(rows);
    for (size_t i = 0; i < counts.size(); ++i)
      own[i] = greater(kFloor, own[i] * (1 - step) + float(counts[i]) * each);
  }

  void judge_forecasts(int layer, std::span<const int> counts, int rows) {
    Trust::Evidence skew, topic, recency;
    const float each = 1 / float(rows);
    for (int index = 0; index < experts_; ++index) {
      const int expert = layer * experts_ + index;
      const float lasting = lasting_[expert], share = float(counts[index]) * each;
      skew.add(lasting - mean_, share - mean_);
      topic.add(topical_[expert] - lasting, share - lasting);
      recency.add(recent_[expert] - lasting, share - lasting);
    }
    const float memory = 1 - 1 / (kTrustPasses * float(rows_.size()));
    skew_trust_.observe(skew, memory);
    topic_trust_.observe(topic, memory);
    recency_trust_.observe(recency, memory);
  }

  int experts_;
  float mean_;
  std::vector<int> runs_;
  std::vector<int64_t> rows_;  // seen by each layer
  std::vector<float> lasting_, topical_, recent_;
  Trust skew_trust_{1}, topic_trust_{0}, recency_trust_{0.6f};
};

}  // namespace ntx
