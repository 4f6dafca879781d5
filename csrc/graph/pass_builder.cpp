#include "graph/pass_builder.h"

#include <algorithm>
#include <cmath>

namespace ntx {
namespace {

void add_mask(Pass& pass, RowView& view, int trunk) {
  require(view.slot - trunk < kTreeSpan, "a tree reaches too many slots past its trunk");
  view.trunk = trunk;
  view.mask = int(pass.masks.size());
  pass.masks.resize(pass.masks.size() + kMaskWords);
}

void reveal(Pass& pass, const RowView& view, int slot) {
  const int bit = slot - view.trunk;
  pass.masks[view.mask + bit / 32] |= 1u << bit % 32;
}

// A row sees what its parent sees, and itself.
void inherit_view(Pass& pass, const RowView& parent, RowView& view) {
  if (parent.mask == kNoMask && view.slot == parent.slot + 1) return;
  add_mask(pass, view, parent.trunk);
  if (parent.mask != kNoMask) std::copy_n(&pass.masks[parent.mask], kMaskWords, &pass.masks[view.mask]);
  reveal(pass, view, view.slot);
}

void view_ancestors(Pass& pass, std::span<const int> ancestors, RowView& view) {
  require(ancestors.front() >= 0 && ancestors.back() < view.slot &&
              std::ranges::adjacent_find(ancestors, std::greater_equal()) == ancestors.end(),
          "ancestors must be rising slots before the row's own");
  add_mask(pass, view, ancestors.front() + 1);
  for (const int slot : ancestors.subspan(1)) reveal(pass, view, slot);
  reveal(pass, view, view.slot);
}

void add_sequence(Pass& pass, const ModelLayout& layout, std::span<const Row> rows,
                  const std::vector<int>& table) {
  const Limits& limits = layout.limits;
  const int first = pass.size(), table_start = int(pass.page_numbers.size());
  pass.sequences.push_back({first, int(rows.size())});

  int last_slot = -1;
  for (const Row& row : rows) {
    require(row.token >= 0 && row.token < layout.network.width(layout.network.logits),
            "a token is outside the vocabulary");
    require(row.slot > last_slot && row.slot < limits.context, "slots must rise, within the context");
    require(row.position >= 0, "a position is negative");
    require(row.parent == kNoParent || (row.parent >= first && row.parent < pass.size()),
            "a parent must be an earlier row of the same sequence");
    require(row.parent == kNoParent || row.ancestors.empty(), "a row has a parent or ancestors, not both");
    last_slot = row.slot;

    RowView view{row.slot, row.slot + 1, kNoMask, table_start};
    if (row.parent != kNoParent) inherit_view(pass, pass.rows[row.parent], view);
    if (!row.ancestors.empty()) view_ancestors(pass, row.ancestors, view);
    if (row.wants_logits) pass.logit_rows.push_back(pass.size());
    pass.rows.push_back(view);
    pass.tokens.push_back(float(row.token));
    for (const RopeTable& rope : layout.network.ropes) {
      const float periods = rope.period == 0 ? 0
                            : rope.smooth    ? greater(0.0f, float(row.position + 1) / float(rope.period) - 1)
                                             : float(row.position / rope.period);
      const float magnitude = rope.magnitude + rope.growth * std::log1p(periods);
      for (const float frequency : rope.frequencies) {
        const float angle = float(row.position + rope.shift) * frequency;
        pass.rotations.push_back({std::cos(angle) * magnitude, std::sin(angle) * magnitude});
      }
    }
  }

  require(size_t(last_slot / kPageSize) < table.size(), "a page table is too short for its rows");
  for (int index = 0; index <= last_slot / kPageSize; ++index) {
    require(table[index] >= 0 && table[index] < limits.kv_pages, "a page is outside the KV cache");
    pass.page_numbers.push_back(table[index]);
  }
}

void require_chains(const Pass& pass) {
  for (const auto [first, count] : pass.sequences) {
    for (int row = first; row < first + count; ++row) {
      const RowView& view = pass.rows[row];
      bool whole = view.slot == pass.rows[first].slot + row - first;
      for (int slot = view.trunk; slot < view.slot; ++slot) whole &= view.sees(slot, pass.masks.data());
      require(whole, "this model takes guesses only as a chain");
    }
  }
}

}  // namespace

std::vector<int> parent_slots(std::span<const Row> rows, bool all_guess) {
  std::vector<int> slots;
  for (const Row& row : rows) {
    slots.push_back(row.parent != kNoParent  ? rows[row.parent].slot
                    : !row.ancestors.empty() ? row.ancestors.back()
                    : all_guess              ? row.slot - 1
                                             : RecurrentStore::kNoGuess);
  }
  return slots;
}

Pass build_pass(const ModelLayout& layout, std::span<const Row> rows, const PageTables& page_tables) {
  require(!rows.empty() && rows.size() <= size_t(layout.limits.max_rows),
          "a pass takes from 1 to max_rows rows");
  Pass pass;
  pass.vocabulary = layout.network.width(layout.network.logits);
  std::vector<bool> seen(page_tables.size());
  while (!rows.empty()) {
    const int sequence = rows[0].sequence;
    require(sequence >= 0 && size_t(sequence) < page_tables.size(), "a sequence has no page table");
    require(!seen[sequence], "the rows of a sequence must be adjacent");
    seen[sequence] = true;
    const size_t count =
        std::find_if(rows.begin(), rows.end(), [&](const Row& row) { return row.sequence != sequence; }) -
        rows.begin();
    add_sequence(pass, layout, rows.first(count), page_tables[sequence]);
    rows = rows.subspan(count);
  }
  const LookUp* look_up = layout.network.first<LookUp>();
  const auto counts_slots = [](const KvShape& shape) {
    return shape.is_index || shape.biased || shape.listed;
  };
  if (std::ranges::any_of(layout.network.groups, counts_slots) || (look_up && look_up->hashes()))
    require_chains(pass);
  require(pass.sequences.size() <= kMaxSequences, "a pass has too many sequences");
  require(pass.logit_rows.size() <= size_t(layout.limits.max_logit_rows), "too many rows want logits");
  return pass;
}

}  // namespace ntx
