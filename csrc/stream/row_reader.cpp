#include "stream/row_reader.h"

#include <algorithm>
#include <cstring>
#include <future>

namespace ntx {
namespace {

constexpr size_t kRowsInBuffer = 256;
constexpr size_t kReaders = 4;  // a prompt wants tens of thousands of rows, which one queue is slow to bring
// A drive takes about as long over a request as over so many more bytes.
constexpr size_t kWidestGap = 32 * kKiB;
constexpr size_t kLongestRequest = 256 * kKiB;

size_t readers_for(size_t rows) { return lesser(kReaders, ceil_div(rows, kRowsInBuffer)); }

size_t buffer_bytes(size_t row_bytes, size_t most_rows) {
  return lesser(most_rows, kRowsInBuffer) * (round_up(row_bytes, kBlock) + kBlock);
}

}  // namespace

size_t RowReader::host_bytes(size_t row_bytes, size_t most_rows) {
  return readers_for(most_rows) * buffer_bytes(row_bytes, most_rows);
}

RowReader::RowReader(Source& source, const MatrixLayout& matrix, size_t most_rows)
    : source_(source),
      matrix_(matrix),
      buffer_bytes_(buffer_bytes(matrix.row_bytes(), most_rows)),
      buffers_(matrix.rows_c() > 0 ? host_bytes(matrix.row_bytes(), most_rows) : 0) {}

void RowReader::read(std::vector<WantedRow> rows) {
  if (rows.empty()) return;
  std::ranges::sort(rows, {}, &WantedRow::row);
  const size_t readers = lesser(readers_for(rows.size()), buffers_.size() / buffer_bytes_);
  const auto read_share = [&](size_t reader) {
    const size_t first = reader * rows.size() / readers, end = (reader + 1) * rows.size() / readers;
    read_in_order(std::span(rows).subspan(first, end - first), buffers_.data() + reader * buffer_bytes_);
  };
  std::vector<std::future<void>> others;
  for (size_t reader = 1; reader < readers; ++reader)
    others.push_back(std::async(std::launch::async, read_share, reader));
  read_share(0);
  for (std::future<void>& other : others) other.get();
}

void RowReader::read_in_order(std::span<const WantedRow> rows, uint8_t* buffer) const {
  while (!rows.empty()) {
    std::vector<Read> reads;
    std::vector<const uint8_t*> arrivals;
    for (const WantedRow& wanted : rows) {
      const FileRange own = matrix_.range(wanted.row, 1);
      Read read{own, buffer};
      bool joins = false;
      if (!reads.empty()) {
        const Read& last = reads.back();
        const FileRange both{own.file, last.range.offset, own.offset + own.bytes - last.range.offset};
        joins = both.bytes <= lesser(kLongestRequest, last.range.bytes + kWidestGap + own.bytes);
        read = joins ? Read{both, last.blocks} : Read{own, last.blocks + last.range.padded_bytes()};
      }
      if (size_t(read.blocks - buffer) + read.range.padded_bytes() > buffer_bytes_) break;
      if (joins) reads.pop_back();
      reads.push_back(read);
      arrivals.push_back(read.blocks + read.range.skew() + (own.offset - read.range.offset));
    }
    source_.read(reads);
    for (size_t i = 0; i < arrivals.size(); ++i)
      std::memcpy(rows[i].target, arrivals[i], matrix_.row_bytes());
    rows = rows.subspan(arrivals.size());
  }
}

}  // namespace ntx
