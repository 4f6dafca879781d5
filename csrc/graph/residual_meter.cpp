#include "graph/residual_meter.h"

#include <cmath>

namespace ntx {
namespace {

double cosine(const float* first, const float* second, size_t count) {
  double product = 0, first_square = 0, second_square = 0;
  for (size_t i = 0; i < count; ++i) {
    product += double(first[i]) * second[i];
    first_square += double(first[i]) * first[i];
    second_square += double(second[i]) * second[i];
  }
  return product == 0 ? 0 : product / std::sqrt(first_square * second_square);
}

}  // namespace

ResidualMeter::ResidualMeter(int rows, int width) : rows_(rows), width_(width) {}

void ResidualMeter::observe(Queue& queue, const float* residual) {
  std::swap(before_, after_);
  after_.resize(rows_ * width_);
  queue.copy(after_.data(), residual, after_.size() * sizeof(float));
  queue.synchronize();
  if (before_.empty()) return;
  double sum = 0;
  for (size_t row = 0; row < rows_; ++row)
    sum += cosine(&before_[row * width_], &after_[row * width_], width_);
  similarities_.push_back(sum / rows_);
}

}  // namespace ntx
