#pragma once

#include "state/page_frames.h"

namespace ntx {

// Attention layers whose keys and values have one shape.
struct StateGroup {
  KvShape shape;
  int layers = 0;
  // With a window, the group may have an arena of so many frames. Otherwise it has a part of every page's
  // frame.
  int frames = 0;

  size_t page_bytes() const { return layers * shape.layer_bytes(); }
};

struct StateLayout {
  static constexpr int kNoGroup = -1;

  std::vector<StateGroup> groups;
  int pages = 0, spilled_pages = 0;  // those are in RAM, until weights make room for them
  bool has_ram = true;               // or else they are nowhere until then
  int spilled_frames = 0;            // of the first arena. They always have RAM

  int spilling_group() const;
  size_t spilled_frame_bytes() const;
  size_t window_host_bytes() const { return PageFrames::host_bytes(spilled_frame_bytes(), spilled_frames); }
  size_t frame_bytes() const;
  size_t device_bytes() const;
  size_t spilled_bytes() const { return spilled_pages * frame_bytes(); }
  size_t host_bytes() const { return has_ram ? PageFrames::host_bytes(frame_bytes(), spilled_pages) : 0; }
};

// The bytes of all that sequences keep between passes. Whose they are, and for how long, is the caller's
// affair.
class StateStore {
 public:
  static constexpr int kNoFrame = -1;

  StateStore(Device& device, LoansByBorrower& loans, StateLayout layout);

  PageFrames& pages() { return pages_; }
  // The frames of the arena that spills.
  PageFrames& window() { return window_; }
  // Each takes note of what a pass needs, and returns the loans that would bring it all to the device.
  int note_pages(const Pass& pass);
  int note_window(const Pass& pass);
  void gather(Executor& executor) { pages_.gather(executor), window_.gather(executor); }
  bool is_in_ram(int group, int frame) const { return group == spilling_group_ && !window_.on_device(frame); }
  // For a group with an arena: the frame of each page, which the caller sets between passes.
  std::span<int> frames(int group) { return arenas_.at(group).frames; }

  // What a page has in all the groups without an arena.
  std::span<uint8_t> page_frame(int page) const;
  std::span<uint8_t> arena_frame(int group, int frame) const;

  // Fills in the pass's groups and pages. Up to `staged_pages` of each group go through `staging`.
  void locate(Pass& pass, uint8_t* staging, int staged_pages) const;
  // Slots count through the cache: page * kPageSize + slot in the page.
  void copy(Executor& executor, std::span<const std::pair<int, int>> moves) const;

 private:
  struct Arena {
    size_t offset = 0;               // in a page's frame, for a group without memory of its own
    std::unique_ptr<Memory> memory;  // unless it spills
    std::vector<int> frames;
  };

  uint8_t* frame_address(int group, int frame) const;
  // Null if it has no frame.
  uint8_t* address(int group, int page) const;
  void locate_sequence(Pass& pass, int group, RowRange sequence, uint8_t* staging, int staged_pages) const;

  const StateLayout layout_;
  const int spilling_group_;
  PageFrames pages_, window_;
  std::vector<Arena> arenas_;
};

}  // namespace ntx
