#include "state/recurrent_store.h"

#include <algorithm>
#include <map>

#include "core/error.h"

namespace ntx {
namespace {

constexpr int kSpoilt = -1;  // a length

}  // namespace

// Adds one sequence's chain.
class RecurrentStore::Builder {
 public:
  Builder(RecurrentStore& store, Recurrence& to, int state)
      : store_(store),
        to_(to),
        state_(state),
        address_(store.address(state)),
        length_(store.lengths_[state]) {
    require(std::ranges::count(to.chains, address_, &Chain::state) == 0, "each sequence has its own state");
    to.chains.push_back({address_, {int(to.steps.size()), 0}, {int(to.saves.size()), 0}});
  }

  void take_in(int row, int slot) {
    if (slot == 0) length_ = 0;
    require(slot == length_, "recurrent state cannot go back or skip tokens");
    to_.nodes[row] = {address_, last_, length_++, kNoEntry};
    step(row, true, last_ != kNoNode);
    trunk_ = row;
  }

  void guess(int row, int slot, int parent_slot) {
    const int before = node_of(parent_slot);
    const int position = before == kNoNode ? length_ : to_.nodes[before].position + 1;
    require(int(store_.journal_.size()) < store_.layout_.entries, "the journal has no room for more guesses");
    to_.nodes[row] = {address_, before, position, int(store_.journal_.size())};
    store_.journal_.push_back({state_, slot, parent_slot, position});
    to_.has_guesses = true;
    guesses_[slot] = row;
    reach(before);
    step(row, true, before != kNoNode && before == last_);
  }

  void accept(int slot) {
    reach(node_of(slot));
    require(last_ != kNoNode, "only guesses are accepted");
    length_ = to_.nodes[last_].position + 1;
  }

  // Of the last token.
  void save(int state) {
    uint8_t* to = store_.address(state);
    if (to_.steps.back().save) add({nullptr, kNoNode, DeltaStep::kGoOn, false});
    to_.steps.back().save = to;
    to_.saves.push_back({to, last_});
    ++to_.chains.back().saves.count;
    store_.written_.emplace_back(state, length_);
  }

 private:
  void add(const DeltaStep& step) {
    to_.steps.push_back(step);
    ++to_.chains.back().steps.count;
  }

  void step(int node, bool outputs, bool goes_on) {
    const auto start = to_.nodes[node].position == 0 ? DeltaStep::kFromZero : DeltaStep::kFromState;
    add({nullptr, node, goes_on ? DeltaStep::kGoOn : start, outputs});
    last_ = node;
  }

  // Replays the guesses that lead to a node.
  void reach(int node) {
    if (node == last_ || node == trunk_) return;
    const int before = to_.nodes[node].before;
    reach(before);
    step(node, false, before != kNoNode && before == last_);
  }

  int node_of(int slot) {
    if (slot == length_ - 1 && length_ != kSpoilt) return trunk_;
    if (const auto known = guesses_.find(slot); known != guesses_.end()) return known->second;
    const std::vector<Entry>& journal = store_.journal_;
    const auto entry =
        std::ranges::find_if(journal, [&](const Entry& at) { return at.state == state_ && at.slot == slot; });
    require(entry != journal.end(), "a guess follows its sequence's last token, or another guess");
    const int before = node_of(entry->parent_slot);
    to_.nodes.push_back({address_, before, entry->position, int(entry - journal.begin())});
    return guesses_[slot] = int(to_.nodes.size()) - 1;
  }

  RecurrentStore& store_;
  Recurrence& to_;
  const int state_;
  uint8_t* const address_;
  int length_;
  int trunk_ = kNoNode;         // the last row that the state takes in
  int last_ = kNoNode;          // of the latest step
  std::map<int, int> guesses_;  // nodes, by slot
};

RecurrentStore::RecurrentStore(Device& device, const RecurrentLayout& layout, int pages, const Loans& loans)
    : layout_(layout),
      loans_(loans),
      memory_(device.allocate(layout.device_bytes())),
      host_memory_(device, greater(0, layout.host_states - loans.count()) * layout.state_bytes),
      owners_(pages),
      checkpoints_(pages, kNoState),
      lengths_(layout.device_states + layout.host_states) {
  for (int loan = 0; loan < loans.count(); ++loan)
    require(
        loan < layout.host_states && loans.boundary(loan + 1) - loans.boundary(loan) >= layout.state_bytes,
        "each loan holds a recurrent state");
}

static int page_of(const Pass& pass, const RowView& row) {
  return pass.page_numbers[row.table + row.slot / kPageSize];
}

int RecurrentStore::owner(const Pass& pass, int row) const { return owners_[page_of(pass, pass.rows[row])]; }

int RecurrentStore::loans_wanted(const Pass& pass) const {
  int wanted = 0;
  for (const RowRange& sequence : pass.sequences)
    wanted = greater(wanted, owner(pass, sequence.first) + 1 - layout_.device_states);
  return lesser(wanted, loans_.count());
}

uint8_t* RecurrentStore::address(int state) const {
  require(state >= 0 && size_t(state) < lengths_.size(), "there is no such recurrent state");
  const int in_ram = state - layout_.device_states;
  if (in_ram < 0) return memory_->data() + state * layout_.state_bytes;
  if (in_ram >= loans_.count()) return host_memory_.data() + (in_ram - loans_.count()) * layout_.state_bytes;
  const size_t offset = loans_.boundary(in_ram);
  return in_ram < loans_.lent() ? loans_.on_device(offset) : loans_.in_ram(offset);
}

void RecurrentStore::begin(Pass& pass, std::span<const int> parent_slots, bool begins_tree) {
  if (begins_tree) journal_.clear();
  written_.clear();
  add_chains(pass, parent_slots);
}

void RecurrentStore::go_on(Pass& slice, std::span<const int> parent_slots) {
  finish();
  try {
    add_chains(slice, parent_slots);
  } catch (...) {
    spoil_written();
    throw;
  }
}

void RecurrentStore::add_chains(Pass& pass, std::span<const int> parent_slots) {
  const auto is_trunk = [&](int row) { return parent_slots[row] == kNoGuess; };
  pass.recurrence.nodes.resize(pass.size());
  for (const RowRange& sequence : pass.sequences) {
    const int state = owner(pass, sequence.first), end = sequence.first + sequence.count;
    Builder chain(*this, pass.recurrence, state);
    int row = sequence.first;
    for (; row < end && is_trunk(row); ++row) {
      const RowView& view = pass.rows[row];
      chain.take_in(row, view.slot);
      if (view.slot % kPageSize == kPageSize - 1 && checkpoints_[page_of(pass, view)] != kNoState)
        chain.save(checkpoints_[page_of(pass, view)]);
    }
    if (row > sequence.first) chain.save(state);
    for (; row < end; ++row) {
      require(!is_trunk(row), "with recurrent state, guesses come last");
      chain.guess(row, pass.rows[row].slot, parent_slots[row]);
    }
  }
  spoil_written();
}

Recurrence RecurrentStore::begin_replay(std::span<const std::pair<int, int>> accepted) {
  Recurrence replay;
  written_.clear();
  for (const auto& [state, slot] : accepted) {
    Builder chain(*this, replay, state);
    chain.accept(slot);
    chain.save(state);
  }
  journal_.clear();
  spoil_written();
  return replay;
}

void RecurrentStore::spoil_written() {
  for (const auto& [state, length] : written_) lengths_[state] = kSpoilt;
}

void RecurrentStore::finish() {
  for (const auto& [state, length] : written_) lengths_[state] = length;
}

void RecurrentStore::copy(Queue& queue, int from, int to) {
  require(from != to, "a state is copied to another");
  queue.copy(address(to), address(from), layout_.state_bytes);
  lengths_[to] = lengths_[from];
}

}  // namespace ntx
