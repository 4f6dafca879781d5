#pragma once

#include <future>

#include "graph/pass_builder.h"
#include "graph/weights.h"
#include "stream/row_reader.h"

namespace ntx {

// Finds the rows that a pass's last few tokens hash to, in a table that is mostly too large for RAM.
class NgramTable {
 public:
  static size_t host_bytes(const LookUp& op, size_t row_bytes, const Limits& limits);
  NgramTable(Device& device, Source& source, const ModelLayout& layout, const LookUp& op,
             const Weights& weights);

  // Returns addresses, the same number for each row. What they point to is there after `await`.
  std::vector<const uint8_t*> start(const Pass& pass, std::span<const Row> rows);
  void await();
  // Slots count through the cache.
  void copy(std::span<const std::pair<int, int>> moves);
  void set_tokens(int page, std::span<const int> tokens);

 private:
  void fetch(std::span<const int> wanted);

  const LookUp& op_;
  const MatrixLayout& matrix_;
  const uint8_t* in_ram_;
  const size_t stride_;
  PinnedMemory staging_;
  RowReader reader_;
  std::vector<int> tokens_;  // of each slot of the KV cache
  std::future<void> reading_;
};

}  // namespace ntx
