#pragma once

#include <vector>

#include "core/host_memory.h"
#include "stream/matrix.h"

namespace ntx {

struct WantedRow {
  int row;
  uint8_t* target;
};

// Reads scattered rows of a matrix. Those that lie close together in the file come in one request.
class RowReader {
 public:
  // `most_rows` are about as many as one call wants.
  static size_t host_bytes(size_t row_bytes, size_t most_rows);
  RowReader(Source& source, const MatrixLayout& matrix, size_t most_rows);

  void read(std::vector<WantedRow> rows);

 private:
  void read_in_order(std::span<const WantedRow> rows, uint8_t* buffer) const;

  Source& source_;
  const MatrixLayout& matrix_;
  const size_t buffer_bytes_;
  HostMemory buffers_;
};

}  // namespace ntx
