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
  require(loans.boundary(loans.count()) <= (pages - fixed_) * frame_bytes, "loans end with the KV cache");
  for (int page = 0; page < pages; ++page) page_in_[frame_of_.emplace_back(page + (page >= gap_))] = page;
}

uint8_t* PageFrames::frame_address(int frame) const {
  if (frame < fixed_) return fixed_memory_->data() + frame * frame_bytes_;
  const size_t offset = (frame - fixed_) * frame_bytes_;
  return frame < gap_ ? loans_.on_device(offset) : loans_.in_ram(offset);
}

int PageFrames::note_use(const Pass& pass) {
  if (fixed_ == pages_) return 0;
  const uint64_t before = clock_;
  clock_ += pages_;
  in_use_.clear();
  for (int back = 0, found = 1; std::exchange(found, 0); ++back) {
    for (const RowRange& sequence : pass.sequences) {
      const RowView& last = pass.last_row(sequence);
      if (back > last.slot / kPageSize) continue;
      found = 1;
      const int page = pass.page_numbers[last.table + last.slot / kPageSize - back];
      if (last_used_[page] > before) continue;
      last_used_[page] = clock_ - in_use_.size();
      in_use_.push_back(page);
    }
  }
  int loans = 0;
  while (loans < loans_.count() && overflows(loans)) ++loans;
  return loans;
}

void PageFrames::lend(Executor& executor, int loans) {
  const int old_gap = gap_, new_gap = gap_with(loans);
  uint8_t* spare = frame_address(pages_ + 1);
  if (new_gap != old_gap) executor.exchange({frame_address(new_gap), spare, frame_bytes_});
  loans_.lend(executor, loans);
  if (new_gap == old_gap) return;
  gap_ = new_gap;
  executor.exchange({frame_address(old_gap), spare, frame_bytes_});
  std::swap(page_in_[old_gap], page_in_[new_gap]);
  frame_of_[page_in_[old_gap]] = old_gap;
}

void PageFrames::gather(Executor& executor) {
  std::vector<int> coming;
  for (const int page : std::span(in_use_).first(lesser<size_t>(in_use_.size(), gap_))) {
    if (!on_device(page)) coming.push_back(page);
  }
  if (coming.empty()) return;
  std::vector<int> leaving(page_in_.begin(), page_in_.begin() + gap_);
  std::ranges::nth_element(leaving, leaving.begin() + coming.size(), {},
                           [&](int page) { return last_used_[page]; });
  for (size_t i = 0; i < coming.size(); ++i) {
    executor.exchange({address(leaving[i]), address(coming[i]), frame_bytes_});
    std::swap(page_in_[frame_of_[leaving[i]]], page_in_[frame_of_[coming[i]]]);
    std::swap(frame_of_[leaving[i]], frame_of_[coming[i]]);
  }
}

}  // namespace ntx
