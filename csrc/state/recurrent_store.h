#pragma once

#include "state/loans.h"

namespace ntx {

struct RecurrentLayout {
  size_t state_bytes = 0, entry_bytes = 0;  // over all layers
  int device_states = 0, host_states = 0;
  int entries = 0;  // of the journal

  size_t device_bytes() const { return device_states * state_bytes + entries * entry_bytes; }
  size_t host_bytes() const { return host_states * state_bytes; }
};

// The states of sequences and of checkpoints, and the journal of guesses. Whose they are is the caller's
// affair.
class RecurrentStore {
 public:
  static constexpr int kNoState = -1;
  static constexpr int kNoGuess = -2;  // in place of the slot that a guess follows

  // Each of the first states in RAM lies in a loan, and is on the device while that is made.
  RecurrentStore(Device& device, const RecurrentLayout& layout, int pages, const Loans& loans);

  // How many it takes to bring all the pass's states to the device, as far as there are loans.
  int loans_wanted(const Pass& pass) const;

  // The caller sets these between passes. For each page: the state of the sequence that writes it, and the
  // state that is to stand at the page's end, or kNoState.
  std::span<int> owners() { return owners_; }
  std::span<int> checkpoints() { return checkpoints_; }
  uint8_t* journal() const { return memory_->data() + layout_.device_states * layout_.state_bytes; }

  // Fills in the pass's recurrence. The states that it writes are of no use until `finish`. A new tree
  // empties the journal.
  void begin(Pass& pass, std::span<const int> parent_slots, bool begins_tree);
  // The same for a further slice of that pass. One `finish` ends them all.
  void go_on(Pass& slice, std::span<const int> parent_slots);
  // The replay of some guesses, as (state, the last slot that is accepted).
  Recurrence begin_replay(std::span<const std::pair<int, int>> accepted);
  void finish();
  void copy(Queue& queue, int from, int to);
  std::span<uint8_t> bytes(int state) const { return {address(state), layout_.state_bytes}; }
  // For a state whose bytes were written from outside.
  void set_length(int state, int length) { lengths_.at(state) = length; }

 private:
  struct Entry {
    int state, slot, parent_slot, position;
  };
  class Builder;

  uint8_t* address(int state) const;
  int owner(const Pass& pass, int row) const;
  void spoil_written();
  void add_chains(Pass& pass, std::span<const int> parent_slots);

  const RecurrentLayout layout_;
  const Loans& loans_;
  std::unique_ptr<Memory> memory_;
  PinnedMemory host_memory_;
  std::vector<int> owners_, checkpoints_;
  std::vector<int> lengths_;                  // how many tokens each state has taken in
  std::vector<std::pair<int, int>> written_;  // states and their lengths, once the pass is done
  std::vector<Entry> journal_;
};

}  // namespace ntx
