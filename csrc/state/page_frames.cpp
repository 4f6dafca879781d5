#include "state/page_frames.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace ntx {

// Beside the empty frame, there is one through which a page gets out of the boundary's way.
size_t PageFrames::host_bytes(size_t frame_bytes, int spilled_pages) {
  return spilled_pages > 0 ? (spilled_pages + 2) * frame_bytes : 0;
}

PageFrames::PageFrames(Device& device, Loans& loans, size_t frame_bytes, int pages, int spilled_pages)
    : loans_(loans),
      frame_bytes_(frame_bytes),
      pages_(pages),
      fixed_(frame_bytes > 0 ? pages - spilled_pages : pages),
      gap_(fixed_),
      fixed_memory_(device.allocate(fixed_ * frame_bytes)),
      page_in_(pages + 1, kNoPage),
      last_used_(pages) {
  const size_t lendable = loans.boundary(loans.count()), unfixed = (pages - fixed_) * frame_bytes;
  require(spills() ? lendable <= unfixed : lendable >= unfixed && unfixed > 0, "loans end with the KV cache");
  for (int page = 0; page < pages; ++page) page_in_[frame_of_.emplace_back(page + (page >= gap_))] = page;
}

uint8_t* PageFrames::frame_address(int frame) const {
  if (frame < fixed_) return fixed_memory_->data() + frame * frame_bytes_;
  const size_t offset = (frame - fixed_) * frame_bytes_;
  return frame < gap_ ? loans_.on_device(offset) : spills() ? loans_.in_ram(offset) : nullptr;
}

int PageFrames::loans_for(int pages) const {
  int loans = 0;
  while (loans < loans_.count() && pages > gap_with(loans)) ++loans;
  return loans;
}

void PageFrames::stamp(int page, uint64_t time) {
  filled_ += (time > 0) - (std::exchange(last_used_.at(page), time) > 0);
}

void PageFrames::empty(int page) { stamp(page, 0); }

int PageFrames::note_use(int page) {
  stamp(page, ++clock_);
  return loans_for(filled_);
}

int PageFrames::note_use(std::span<const int> pages) {
  const uint64_t before = clock_;
  clock_ += pages_;
  in_use_.clear();
  for (const int page : pages) {
    if (last_used_.at(page) > before) continue;
    stamp(page, clock_ - in_use_.size());
    in_use_.push_back(page);
  }
  return loans_for(spills() ? int(in_use_.size()) : filled_);
}

void PageFrames::swap_frames(int page, int other) {
  std::swap(page_in_[frame_of_[page]], page_in_[frame_of_[other]]);
  std::swap(frame_of_[page], frame_of_[other]);
}

void PageFrames::vacate(Executor& executor, int loans) {
  for (int frame = gap_with(loans), free = 0; frame < gap_; ++frame) {
    if (last_used_[page_in_[frame]] == 0) continue;
    while (last_used_[page_in_[free]] > 0) ++free;
    executor.exchange({frame_address(free), frame_address(frame), frame_bytes_});
    swap_frames(page_in_[free], page_in_[frame]);
  }
}

void PageFrames::lend(Executor& executor, int loans) {
  const int old_gap = gap_, new_gap = gap_with(loans);
  const auto pass_through_spare = [&](int frame) {
    if (spills() && new_gap != old_gap)
      executor.exchange({frame_address(frame), frame_address(pages_ + 1), frame_bytes_});
  };
  pass_through_spare(new_gap);
  loans_.lend(executor, loans);
  if (new_gap == old_gap) return;
  gap_ = new_gap;
  pass_through_spare(old_gap);
  std::swap(page_in_[old_gap], page_in_[new_gap]);
  frame_of_[page_in_[old_gap]] = old_gap;
}

void PageFrames::bring(Executor& executor, std::span<const int> noted) {
  std::vector<int> coming;
  for (const int page : noted.first(lesser<size_t>(noted.size(), gap_))) {
    if (!on_device(page)) coming.push_back(page);
  }
  if (coming.empty()) return;
  std::vector<int> leaving(page_in_.begin(), page_in_.begin() + gap_);
  std::ranges::nth_element(leaving, leaving.begin() + coming.size(), {},
                           [&](int page) { return last_used_[page]; });
  for (size_t i = 0; i < coming.size(); ++i) {
    if (spills()) executor.exchange({address(leaving[i]), address(coming[i]), frame_bytes_});
    swap_frames(leaving[i], coming[i]);
  }
}

}  // namespace ntx
