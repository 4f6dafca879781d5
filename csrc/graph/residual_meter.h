#pragma once

#include "core/backend.h"

namespace ntx {

// Measures how little each layer changes the residual stream.
class ResidualMeter {
 public:
  ResidualMeter(int rows, int width);

  // Call it before the first layer and after each. It waits for the queue.
  void observe(Queue& queue, const float* residual);
  // For each layer, the cosine between its input and its output, averaged over the rows.
  const std::vector<double>& similarities() const { return similarities_; }

 private:
  const size_t rows_, width_;
  std::vector<float> before_, after_;
  std::vector<double> similarities_;
};

}  // namespace ntx
