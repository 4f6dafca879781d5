#include "graph/embedder.h"

#include <cstring>
#include <unordered_map>

namespace ntx {

size_t Embedder::stride(const Device& device, const MatrixLayout& matrix) {
  const bool stages = matrix.rows_c() > 0 || (matrix.rows_b > 0 && !device.is_host());
  return stages ? round_up(matrix.row_bytes() + kOverread, 16) : 0;
}

size_t Embedder::host_bytes(const Device& device, const MatrixLayout& matrix, int max_rows) {
  return stride(device, matrix) * max_rows +
         (matrix.rows_c() > 0 ? RowReader::host_bytes(matrix.row_bytes(), max_rows) : 0);
}

Embedder::Embedder(Device& device, Source& source, const ModelLayout& layout, const Weights& weights)
    : matrix_(layout.matrices[layout.embed().matrix]),
      tier_a_(weights.tier_a(layout.embed().matrix)),
      tier_b_(weights.tier_b(layout.embed().matrix)),
      reads_tier_b_(device.is_host()),
      stride_(stride(device, matrix_)),
      staging_(device, stride_ * layout.limits.max_rows),
      reader_(source, matrix_, layout.limits.max_rows) {}

std::vector<const uint8_t*> Embedder::find(std::span<const Row> rows) {
  const size_t row_bytes = matrix_.row_bytes();
  std::unordered_map<int, const uint8_t*> staged;
  std::vector<WantedRow> on_drive;
  const auto address = [&](int token) -> const uint8_t* {
    const int in_b = token - matrix_.rows_a;
    if (in_b < 0) return tier_a_ + token * row_bytes;
    if (in_b < matrix_.rows_b && reads_tier_b_) return tier_b_ + in_b * row_bytes;
    // A GPU needs the row aligned, which the file does not promise.
    uint8_t* place = staging_.data() + staged.size() * stride_;
    const auto [entry, is_new] = staged.try_emplace(token, place);
    if (is_new && in_b < matrix_.rows_b) {
      std::memcpy(place, tier_b_ + in_b * row_bytes, row_bytes);
    } else if (is_new) {
      on_drive.push_back({token, place});
    }
    return entry->second;
  };

  std::vector<const uint8_t*> addresses;
  for (const Row& row : rows) addresses.push_back(address(row.token));
  reader_.read(std::move(on_drive));
  return addresses;
}

}  // namespace ntx
