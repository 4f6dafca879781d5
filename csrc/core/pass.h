// One pass, as every back end sees it.
#pragma once

#include <vector>

#include "core/kv.h"
#include "core/recurrence.h"

namespace ntx {

constexpr int kMaxSequences = 256;  // in one pass
constexpr int kTreeSpan = 2048;     // how many slots past its trunk a tree may reach
constexpr int kMaskWords = kTreeSpan / 32;
constexpr int kNoMask = -1;

// The most that a model's passes ask of a back end.
struct Demands {
  int context = 0;  // slots of one sequence
  int max_rows = 0, max_logit_rows = 0;
  int vocab_size = 0;
  int widest_input = 0, widest_output = 0;  // of the products that share an input
  int input_multiple = 0;                   // every input's width is a multiple of this
  int rotations = 0;                        // for each row
  int staged_pages = 0;                     // of each group
  std::vector<KvShape> groups;
  int table_rows = 0;       // that each row looks up, beside its token's embedding
  int delta_head_size = 0;  // 0 without recurrent layers
  int guesses = 0;          // that the journal holds
  bool has_tracks = false;
  int index_heads = 0;
  int choosing_heads = 0, choosing_size = 0;  // of an indexer over entries
  int widest_head = 0;                        // of the inputs of products by head
  bool exact = false;                         // a row's results may not depend on the pass that it is in
};

// Which slots of its sequence a row attends to.
struct RowView {
  int slot;       // the last one it sees, which is its own unless it sees ahead
  int trunk;      // it sees every slot below this
  int mask;       // where the bits for the slots from `trunk` on start in Pass::masks, or kNoMask
  int table;      // where its sequence's first page is, or would be, in the list of pages
  int first = 0;  // it sees nothing before this
  int ahead = 0;  // how many slots it sees after its own

  NTX_INLINE int own_slot() const { return slot - ahead; }
  NTX_INLINE bool sees(int other, const uint32_t* masks) const {
    if (other < first || other > slot) return false;
    if (other < trunk) return true;
    const int bit = other - trunk;
    return (masks[mask + bit / 32] >> (bit % 32)) & 1;
  }
  // The same for 32 slots, as bits.
  NTX_INLINE uint32_t seen_from(int start, const uint32_t* masks) const {
    uint32_t seen = lowest_bits(trunk - start);
    if (const int bit = start - trunk; mask != kNoMask && bit > -32) {
      const auto word = [&](int at) { return unsigned(at) < kMaskWords ? masks[mask + at] : 0; };
      seen |= uint32_t((uint64_t(word((bit >> 5) + 1)) << 32 | word(bit >> 5)) >> (bit & 31));
    }
    return seen & lowest_bits(slot + 1 - start) & ~lowest_bits(first - start);
  }
};

struct Rotation {
  float cos, sin;
};

// The first 2 * `pairs` values of each head are turned. Without pairs, none is.
struct Rope {
  int first = 0, pairs = 0;   // among a row's rotations
  bool split_halves = false;  // a pair is (i, i + pairs), not (2i, 2i + 1)
};

// What differs from one group of attention layers to another.
struct GroupPass {
  std::vector<RowView> rows;  // their tables are in Pass::pages
  // Pages in RAM that so many rows read that each layer's part is first copied to the device.
  std::vector<const uint8_t*> staged;
};

struct Pass {
  std::vector<RowView> rows;  // their tables are in `page_numbers`
  std::vector<RowRange> sequences;
  std::vector<int> page_numbers;
  std::vector<uint32_t> masks;
  std::vector<Rotation> rotations;         // [row][Demands::rotations]
  std::vector<float> tokens;               // as formulas take them
  std::vector<int> logit_rows;             // rising
  std::vector<const uint8_t*> embeddings;  // each row's token, then its table rows or positions, as stored
  std::vector<GroupPass> groups;
  std::vector<PageAddress> pages;
  Recurrence recurrence;
  int vocabulary = 0;          // logits are wanted for so many of the first tokens
  bool drafts = false;         // it runs the model's drafting head, not the model
  bool serves_misses = false;  // the device finds its experts by itself, though some are in RAM

  int size() const { return static_cast<int>(rows.size()); }
  int input_rows(bool logit_rows_only) const { return logit_rows_only ? int(logit_rows.size()) : size(); }
  const RowView& last_row(RowRange sequence) const { return rows[sequence.first + sequence.count - 1]; }

  // Cuts each sequence's rows into runs of at most `limit`.
  std::vector<RowRange> tiles(int limit) const {
    std::vector<RowRange> result;
    for (const RowRange& sequence : sequences) {
      for (int done = 0; done < sequence.count; done += limit) {
        result.push_back({sequence.first + done, lesser(limit, sequence.count - done)});
      }
    }
    return result;
  }
};

}  // namespace ntx
