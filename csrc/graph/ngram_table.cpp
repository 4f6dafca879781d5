#include "graph/ngram_table.h"

#include <cstring>
#include <unordered_map>

namespace ntx {
namespace {

constexpr size_t kFewReads = 64;

size_t stride_for(size_t row_bytes) { return round_up(row_bytes + kOverread, 16); }
size_t most_wanted(const LookUp& op, const Limits& limits) { return limits.max_rows * op.sizes.size(); }

}  // namespace

size_t NgramTable::host_bytes(const LookUp& op, size_t row_bytes, const Limits& limits) {
  constexpr size_t kBookkeeping = 96;  // for a wanted row, in `start` and `fetch`
  return most_wanted(op, limits) * (stride_for(row_bytes) + kBookkeeping) +
         RowReader::host_bytes(row_bytes, most_wanted(op, limits)) +
         sizeof(int) * limits.kv_pages * kPageSize;
}

NgramTable::NgramTable(Device& device, Source& source, const ModelLayout& layout, const LookUp& op,
                       const Weights& weights)
    : op_(op),
      matrix_(layout.matrices[op.matrix]),
      in_ram_(weights.tier_b(op.matrix)),
      stride_(stride_for(matrix_.row_bytes())),
      staging_(device, most_wanted(op, layout.limits) * stride_),
      reader_(source, matrix_, most_wanted(op, layout.limits)),
      tokens_(layout.limits.kv_pages * kPageSize) {}

std::vector<const uint8_t*> NgramTable::start(const Pass& pass, std::span<const Row> rows) {
  reading_ = {};  // which waits for that of a pass that was abandoned
  std::unordered_map<int, size_t> places;
  std::vector<int> wanted;
  std::vector<const uint8_t*> addresses;
  const auto want = [&](int table_row) {
    const auto [place, is_new] = places.try_emplace(table_row, wanted.size());
    if (is_new) wanted.push_back(table_row);
    addresses.push_back(staging_.data() + place->second * stride_);
  };
  for (size_t row = 0; row < rows.size(); ++row) {
    if (!op_.hashes()) {
      want(op_.starts[0] + rows[row].token);
      continue;
    }
    const size_t heads_each = op_.sizes.size() / (op_.multipliers.size() - 1);
    const RowView& view = pass.rows[row];
    const auto token_at = [&](int slot) -> int& {
      return tokens_[pass.page_numbers[view.table + slot / kPageSize] * kPageSize + slot % kPageSize];
    };
    token_at(view.slot) = rows[row].token;
    uint64_t hash = rows[row].token * op_.multipliers[0];
    bool ended = false;
    for (size_t back = 1, head = 0; back < op_.multipliers.size(); ++back) {
      ended = ended || int(back) > view.slot || token_at(view.slot - int(back)) == op_.end_token;
      hash ^= (ended ? op_.end_token : token_at(view.slot - int(back))) * op_.multipliers[back];
      for (; head < back * heads_each; ++head) want(int(op_.starts[head] + hash % op_.sizes[head]));
    }
  }
  // Waking a thread, and being woken by it, takes longer than reading a few rows.
  const bool meanwhile = matrix_.rows_c() > 0 && wanted.size() > kFewReads;
  reading_ = std::async(meanwhile ? std::launch::async : std::launch::deferred,
                        [this, wanted = std::move(wanted)] { fetch(wanted); });
  return addresses;
}

void NgramTable::await() {
  if (reading_.valid()) reading_.get();
}

void NgramTable::fetch(std::span<const int> wanted) {
  constexpr size_t kAhead = 8, kCacheLine = 64, kFirstBytes = 256;
  const size_t bytes = matrix_.row_bytes();
  std::vector<WantedRow> on_drive;
  for (size_t i = 0; i < wanted.size(); ++i) {
    uint8_t* place = staging_.data() + i * stride_;
    // Each row in RAM misses every cache, so several are asked for at once.
    if (i + kAhead < wanted.size() && wanted[i + kAhead] < matrix_.rows_b) {
      const uint8_t* later = in_ram_ + wanted[i + kAhead] * bytes;
      for (size_t at = 0; at < lesser(bytes, kFirstBytes); at += kCacheLine) __builtin_prefetch(later + at);
    }
    if (wanted[i] < matrix_.rows_b) {
      std::memcpy(place, in_ram_ + wanted[i] * bytes, bytes);
    } else {
      on_drive.push_back({wanted[i], place});
    }
  }
  reader_.read(std::move(on_drive));
}

void NgramTable::copy(std::span<const std::pair<int, int>> moves) {
  for (const auto& [from, to] : moves) tokens_.at(to) = tokens_.at(from);
}

void NgramTable::set_tokens(int page, std::span<const int> tokens) {
  for (size_t i = 0; i < tokens.size(); ++i) tokens_.at(page * kPageSize + i) = tokens[i];
}

}  // namespace ntx
