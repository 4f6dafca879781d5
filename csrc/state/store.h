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
  std::vector<StateGroup> groups;
  int pages = 0, spilled_pages = 0;  // those are in RAM, until weights make room for them
  bool has_ram = true;               // or else they are nowhere until then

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

  StateStore(Device& device, Loans& loans, StateLayout layout);

  PageFrames& pages() { return pages_; }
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
    size_t offset = 0;  // in a page's frame, for a group without memory of its own
    std::unique_ptr<Memory> memory;
    std::vector<int> frames;
  };

  // Null if it has no frame.
  uint8_t* address(int group, int page) const;
  void locate_sequence(Pass& pass, int group, RowRange sequence, uint8_t* staging, int staged_pages) const;

  const StateLayout layout_;
  PageFrames pages_;
  std::vector<Arena> arenas_;
};

}  // namespace ntx
