#pragma once

#include "graph/pass_builder.h"
#include "graph/weights.h"
#include "stream/row_reader.h"

namespace ntx {

// Finds the embedding rows of a pass. A pass needs few of them, so they are fetched by row, not streamed.
class Embedder {
 public:
  static size_t host_bytes(const Device& device, const MatrixLayout& matrix, int max_rows);
  Embedder(Device& device, Source& source, const ModelLayout& layout, const Weights& weights);

  // Addresses that the device can read, until the next call.
  std::vector<const uint8_t*> find(std::span<const Row> rows);

 private:
  static size_t stride(const Device& device, const MatrixLayout& matrix);

  const MatrixLayout& matrix_;
  const uint8_t *tier_a_, *tier_b_;
  bool reads_tier_b_;
  size_t stride_;
  PinnedMemory staging_;
  RowReader reader_;
};

}  // namespace ntx
