#pragma once

#include "state/loans.h"

namespace ntx {

// Gives each page of the KV cache a frame: on the device for the pages in use, and in RAM for those that have
// been idle longest. Callers only ever see page numbers. A window's arena can have its frames as such
// "pages".
//
// The first frames are on the device for good, and the others lie in the Loans. The one that their boundary
// cuts stays empty.
//
// Where the Loans have no RAM, nor have the frames beyond the boundary. Every page that holds something then
// stays on the device, until it is emptied.
class PageFrames {
 public:
  // What the Loans need in RAM.
  static size_t host_bytes(size_t frame_bytes, int spilled_pages);
  PageFrames(Device& device, Loans& loans, size_t frame_bytes, int pages, int spilled_pages);

  uint8_t* address(int page) const { return frame_address(frame_of_[page]); }
  bool on_device(int page) const { return frame_of_[page] < gap_; }

  // Whether any page can be off the device.
  bool moves() const { return fixed_ < pages_; }
  // Takes note of a pass's pages, the most needed first. Returns how many loans it takes to have them all on
  // the device.
  int note_use(std::span<const int> pages);
  bool has_memory(int page) const { return spills() || (on_device(page) && last_used_[page] > 0); }
  // For one that lacks it, outside a pass. With the loans that this returns, it can be brought.
  int note_use(int page);
  void empty(int page);
  // Whether some of the noted pages stay in RAM with so many loans.
  bool overflows(int loans) const { return int(in_use_.size()) > gap_with(loans); }
  // Moves pages out of the way of weights that are about to be read again.
  void vacate(Executor& executor, int loans);
  void lend(Executor& executor, int loans);
  // Brings as many of the noted pages to the device as fit.
  void gather(Executor& executor) { bring(executor, in_use_); }
  void bring(Executor& executor, std::span<const int> noted);

 private:
  static constexpr int kNoPage = -1;

  bool spills() const { return loans_.keeps_weights(); }
  int gap_with(int loans) const {
    return lesser(pages_, fixed_ + int(loans_.boundary(loans) / frame_bytes_));
  }
  int loans_for(int pages) const;
  void stamp(int page, uint64_t time);
  void swap_frames(int page, int other);
  uint8_t* frame_address(int frame) const;

  Loans& loans_;
  const size_t frame_bytes_;
  const int pages_, fixed_;
  int gap_;
  std::unique_ptr<Memory> fixed_memory_;
  std::vector<int> frame_of_, page_in_;
  std::vector<int> in_use_;
  std::vector<uint64_t> last_used_;  // of each page; a pass's pages are numbered in the order of `in_use_`
  uint64_t clock_ = 0;
  int filled_ = 0;  // pages that have been used since they were emptied
};

}  // namespace ntx
