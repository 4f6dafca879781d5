#include "graph/ngram_table.h"

#include <cstring>
#include <unordered_map>

namespace ntx {
namespace {

constexpr size_t kReadsAtOnce = 256, kFewReads = 64;
constexpr size_t kReaders = 4;  // a prompt wants tens of thousands of rows, which one queue is slow to bring

size_t stride_for(size_t row_bytes) { return round_up(row_bytes + kOverread, 16); }
size_t read_room(size_t row_bytes) { return round_up(row_bytes, kBlock) + kBlock; }

}  // namespace

size_t NgramTable::host_bytes(const LookUp& op, int row_width, const Limits& limits) {
  constexpr size_t kBookkeeping = 64;
  const size_t widest = sizeof(float) * row_width;
  return limits.rows_at_once() * op.sizes.size() * (stride_for(widest) + kBookkeeping) +
         kReaders * kReadsAtOnce * read_room(widest) + sizeof(int) * limits.kv_pages * kPageSize;
}

NgramTable::NgramTable(Device& device, Source& source, const ModelLayout& layout, const LookUp& op,
                       const Weights& weights)
    : source_(source),
      op_(op),
      matrix_(layout.matrices[op.matrix]),
      in_ram_(weights.tier_b(op.matrix)),
      stride_(stride_for(matrix_.row_bytes())),
      staging_(device, layout.limits.rows_at_once() * op.sizes.size() * stride_),
      blocks_(kReaders * kReadsAtOnce * read_room(matrix_.row_bytes())),
      tokens_(layout.limits.kv_pages * kPageSize) {}

void NgramTable::start(Pass& pass, std::span<const Row> rows) {
  reading_ = {};  // which waits for that of a pass that was abandoned
  std::unordered_map<int, size_t> places;
  std::vector<int> wanted;
  const auto want = [&](int table_row) {
    const auto [place, is_new] = places.try_emplace(table_row, wanted.size());
    if (is_new) wanted.push_back(table_row);
    pass.embeddings.push_back(staging_.data() + place->second * stride_);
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
                        [this, wanted = std::move(wanted)] { read_all(wanted); });
}

void NgramTable::await() {
  if (reading_.valid()) reading_.get();
}

void NgramTable::read_all(std::span<const int> wanted) {
  const size_t each = round_up(ceil_div(wanted.size(), kReaders), kReadsAtOnce);
  std::vector<std::future<void>> others;
  for (size_t reader = 1; reader * each < wanted.size(); ++reader)
    others.push_back(std::async(std::launch::async, &NgramTable::read, this, wanted, reader, each));
  read(wanted, 0, each);
  for (std::future<void>& other : others) other.get();
}

// A reader takes its own `each` of them.
void NgramTable::read(std::span<const int> wanted, size_t reader, size_t each) {
  const size_t end = lesser(wanted.size(), (reader + 1) * each);
  const size_t bytes = matrix_.row_bytes();
  std::vector<Read> reads;
  std::vector<uint8_t*> targets;
  for (size_t i = reader * each; i < end; ++i) {
    uint8_t* to = staging_.data() + i * stride_;
    if (wanted[i] < matrix_.rows_b) {
      std::memcpy(to, in_ram_ + wanted[i] * bytes, bytes);
    } else {
      reads.push_back({matrix_.range(wanted[i], 1),
                       blocks_.data() + (reader * kReadsAtOnce + reads.size()) * read_room(bytes)});
      targets.push_back(to);
    }
    if (reads.empty() || (reads.size() < kReadsAtOnce && i + 1 < end)) continue;
    source_.read(reads);
    for (size_t j = 0; j < reads.size(); ++j)
      std::memcpy(targets[j], reads[j].blocks + reads[j].range.skew(), bytes);
    reads.clear(), targets.clear();
  }
}

void NgramTable::copy(std::span<const std::pair<int, int>> moves) {
  for (const auto& [from, to] : moves) tokens_.at(to) = tokens_.at(from);
}

void NgramTable::set_tokens(int page, std::span<const int> tokens) {
  for (size_t i = 0; i < tokens.size(); ++i) tokens_.at(page * kPageSize + i) = tokens[i];
}

}  // namespace ntx
