#include "state/store.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace ntx {
namespace {

constexpr int kQueriesPerReading = 16;  // a GPU reads a KV head's pages once for so many queries

// Counts back through the slots that the row sees, which in a tree are not adjacent.
int window_start(const Pass& pass, const RowView& view, int window) {
  for (int slot = view.slot; slot >= view.trunk; --slot) {
    if (view.sees(slot, pass.masks.data()) && --window == 0) return slot;
  }
  return greater(0, view.trunk - window);
}

void see_both_ways(std::span<RowView> rows) {
  const int last = rows.back().slot;
  require(last + 1 == int(rows.size()), "an encoder takes a whole sequence in one pass");
  for (RowView& row : rows) row = {last, last + 1, kNoMask, row.table, 0, last - row.slot};
}

// Those that the pass's rows see through a window, or with 0 all. Each sequence's last ones come first.
std::vector<int> pages_seen(const Pass& pass, int window) {
  std::vector<int> firsts, pages;
  for (const RowRange& sequence : pass.sequences) {
    const auto rows = std::span(pass.rows).subspan(sequence.first, sequence.count);
    const int trunk = std::ranges::min(rows, {}, &RowView::trunk).trunk;
    firsts.push_back(window > 0 ? greater(0, trunk - window) / kPageSize : 0);
  }
  for (int back = 0, found = 1; std::exchange(found, 0); ++back) {
    for (size_t i = 0; i < firsts.size(); ++i) {
      const RowView& last = pass.last_row(pass.sequences[i]);
      if (const int index = last.slot / kPageSize - back; index >= firsts[i])
        pages.push_back(pass.page_numbers[last.table + index]), found = 1;
    }
  }
  return pages;
}

}  // namespace

int StateLayout::spilling_group() const {
  const auto first = std::ranges::find_if(groups, [](const StateGroup& group) { return group.frames > 0; });
  require(
      spilled_frames == 0 || (first != groups.end() && 0 < spilled_frames && spilled_frames < first->frames),
      "only some frames of an arena spill");
  return spilled_frames > 0 ? int(first - groups.begin()) : kNoGroup;
}

size_t StateLayout::spilled_frame_bytes() const {
  return spilled_frames > 0 ? groups[spilling_group()].page_bytes() : 0;
}

size_t StateLayout::frame_bytes() const {
  size_t bytes = 0;
  for (const StateGroup& group : groups) bytes += group.frames == 0 ? group.page_bytes() : 0;
  return bytes;
}

size_t StateLayout::device_bytes() const {
  size_t bytes = (pages - spilled_pages) * frame_bytes();
  for (const StateGroup& group : groups) bytes += group.frames * group.page_bytes();
  return bytes - spilled_frames * spilled_frame_bytes();
}

StateStore::StateStore(Device& device, LoansByBorrower& loans, StateLayout layout)
    : layout_(std::move(layout)),
      spilling_group_(layout_.spilling_group()),
      pages_(device, loans[kContext], layout_.frame_bytes(), layout_.pages, layout_.spilled_pages),
      window_(device, loans[kWindow], layout_.spilled_frame_bytes(),
              layout_.spilled_frames > 0 ? layout_.groups[spilling_group_].frames : 0,
              layout_.spilled_frames) {
  size_t offset = 0;
  for (const StateGroup& group : layout_.groups) {
    Arena& arena = arenas_.emplace_back();
    if (group.frames == 0) {
      arena.offset = std::exchange(offset, offset + group.page_bytes());
    } else {
      if (int(arenas_.size()) - 1 != spilling_group_)
        arena.memory = device.allocate(group.frames * group.page_bytes());
      arena.frames.assign(layout_.pages, kNoFrame);
    }
  }
}

int StateStore::note_pages(const Pass& pass) {
  return pages_.moves() ? pages_.note_use(pages_seen(pass, 0)) : 0;
}

int StateStore::note_window(const Pass& pass) {
  if (!window_.moves()) return 0;
  std::vector<int> frames;
  for (const int page : pages_seen(pass, layout_.groups[spilling_group_].shape.window)) {
    if (const int frame = arenas_[spilling_group_].frames[page]; frame != kNoFrame) frames.push_back(frame);
  }
  return window_.note_use(frames);
}

uint8_t* StateStore::frame_address(int group, int frame) const {
  const StateGroup& own = layout_.groups.at(group);
  require(frame >= 0 && frame < own.frames, "a frame is outside its arena");
  return group == spilling_group_ ? window_.address(frame)
                                  : arenas_[group].memory->data() + frame * own.page_bytes();
}

uint8_t* StateStore::address(int group, int page) const {
  const Arena& arena = arenas_[group];
  if (arena.frames.empty()) return pages_.address(page) + arena.offset;
  return arena.frames[page] == kNoFrame ? nullptr : frame_address(group, arena.frames[page]);
}

std::span<uint8_t> StateStore::page_frame(int page) const {
  require(page >= 0 && page < layout_.pages, "a page is outside the KV cache");
  return {pages_.address(page), layout_.frame_bytes()};
}

std::span<uint8_t> StateStore::arena_frame(int group, int frame) const {
  return {frame_address(group, frame), layout_.groups.at(group).page_bytes()};
}

void StateStore::locate(Pass& pass, uint8_t* staging, int staged_pages) const {
  for (int group = 0; group < int(arenas_.size()); ++group) {
    pass.groups.push_back({pass.rows, {}});
    for (const RowRange& sequence : pass.sequences)
      locate_sequence(pass, group, sequence, staging, staged_pages);
  }
}

void StateStore::locate_sequence(Pass& pass, int group, RowRange sequence, uint8_t* staging,
                                 int staged_pages) const {
  const KvShape& shape = layout_.groups[group].shape;
  const std::span rows = std::span(pass.groups[group].rows).subspan(sequence.first, sequence.count);
  const int* numbers = &pass.page_numbers[rows[0].table];
  const int first_written = rows[0].slot / kPageSize, last = rows.back().slot / kPageSize;
  int first = shape.window > 0 ? last : 0;
  for (RowView& row : rows.first(shape.window > 0 ? rows.size() : 0)) {
    row.first = window_start(pass, row, shape.window);
    first = lesser(first, row.first / kPageSize);
    for (int index = row.first / kPageSize; index <= row.slot / kPageSize; ++index)
      require(address(group, numbers[index]), "a page within a row's window has no frame");
  }
  for (RowView& row : rows) row.table = int(pass.pages.size()) - first;
  if (shape.both_ways) see_both_ways(rows);

  std::vector<const uint8_t*>& staged = pass.groups[group].staged;
  // A row reads few of the listed keys, however many heads it has.
  const int queries = sequence.count * (shape.listed ? 1 : shape.heads_per_kv());
  const bool stages = arenas_[group].frames.empty() && !shape.is_index && queries > kQueriesPerReading;
  for (int index = first; index <= last; ++index) {
    uint8_t* page = address(group, numbers[index]);
    if (stages && index < first_written && !pages_.on_device(numbers[index]) &&
        int(staged.size()) < staged_pages) {
      pass.pages.push_back(PageAddress::staged(staging + staged.size() * shape.layer_bytes()));
      staged.push_back(page);
    } else {
      // One between two rows' windows is read, though no row sees it.
      pass.pages.push_back(PageAddress::of_layers(page ? page : address(group, numbers[last])));
    }
  }
}

void StateStore::copy(Executor& executor, std::span<const std::pair<int, int>> moves) const {
  const int slots = layout_.pages * kPageSize;
  for (const auto& [from, to] : moves)
    require(from >= 0 && from < slots && to >= 0 && to < slots, "a slot is outside the KV cache");
  for (int group = 0; group < int(arenas_.size()); ++group) {
    std::vector<SlotMove> own;
    for (const auto& [from, to] : moves) {
      const SlotMove move{address(group, from / kPageSize), address(group, to / kPageSize), from % kPageSize,
                          to % kPageSize};
      if (from != to && move.from && move.to) own.push_back(move);
    }
    executor.move_slots(layout_.groups[group].shape, layout_.groups[group].layers, own);
  }
}

}  // namespace ntx
