#pragma once

#include <array>
#include <deque>

#include "core/host_memory.h"
#include "stream/loader.h"

namespace ntx {

// VRAM that holds weights until a borrower needs it, and as much pinned RAM again. Both are there from the
// start, so a loan cannot run out of memory.
//
//   VRAM  | own | borrowed | weights     |
//   RAM         | weights  | see Terms         |
//                          ^ boundary
class Loans {
 public:
  enum class Terms {
    kTrade,   // the rest of the RAM is the borrower's, so a loan makes the two trade places
    kMirror,  // it has a copy of the weights, so only their return takes time
    kDrop,    // there is no RAM, and whoever has the weights reads them again
  };

  // `sizes` are of the weights that each loan moves. The borrower has `own_bytes` for good: in RAM for a
  // trade, where they are at least room_for(sizes), and otherwise on the device.
  Loans(Device& device, Loader& loader, std::span<const size_t> sizes, Terms terms, size_t own_bytes);
  static size_t room_for(std::span<const size_t> sizes);

  int count() const { return int(starts_.size()) - 1; }
  // They are made in order, and returned in the opposite one.
  int lent() const { return lent_; }
  size_t boundary(int lent) const { return starts_[lent]; }
  // How many it takes for the borrower to have so many bytes, with its own.
  int needed_for(size_t bytes) const;
  bool keeps_weights() const { return terms_ != Terms::kDrop; }

  uint8_t* own() const { return device_memory_->data(); }
  uint8_t* on_device(size_t offset) const { return own() + own_on_device_ + offset; }
  uint8_t* in_ram(size_t offset) const { return host_memory_.data() + offset; }
  uint8_t* weights(int loan) const {
    return loan >= lent_ ? on_device(starts_[loan]) : keeps_weights() ? in_ram(starts_[loan]) : nullptr;
  }

  // Makes a mirror's copy, once the weights are loaded. Whoever changes them later has to renew it.
  void finish_loading(Queue& queue);
  // Nothing else may be reading the weights that move.
  void lend(Executor& executor, int lent);

 private:
  const Terms terms_;
  const std::vector<size_t> starts_;
  const size_t own_on_device_;
  int lent_ = 0;
  std::unique_ptr<Memory> device_memory_;
  HostMemory host_memory_;
  std::deque<std::unique_ptr<Memory>> pins_;
};

// Makes loans as soon as a pass needs them, and returns them once enough passes in a row have not.
class LoanHabit {
 public:
  int loans_for(int needed, int lent, int patience) {
    if (needed >= lent) return slack_passes_ = 0, needed;
    most_needed_ = slack_passes_++ == 0 ? needed : greater(most_needed_, needed);
    if (slack_passes_ <= patience) return lent;
    return slack_passes_ = 0, most_needed_;
  }

 private:
  int slack_passes_ = 0, most_needed_ = 0;
};

// The KV cache borrows as the context grows, a long pass for its activations, each further sequence for its
// recurrent state, and a sliding window for the frames of either.
enum Borrower { kContext, kLongPass, kRecurrent, kWindow, kBorrowers };
using LoansByBorrower = std::array<Loans, kBorrowers>;

}  // namespace ntx
