#pragma once

#include "graph/sizes.h"

namespace ntx {

// Where a network's buffers lie on the device. A long pass spreads them over more memory.
class Activations {
 public:
  // Where a slice of a pass begins in the buffers that last.
  struct Origin {
    int row = 0, logit_row = 0;
  };

  Activations(uint8_t* memory, const Network& network, const Sizes& sizes)
      : network_(network), sizes_(sizes), memory_(memory), places_(sizes.own) {}

  int rows() const { return places_.rows; }
  int rows_at_once() const { return places_.at_once; }
  bool stages() const { return places_.stages; }
  // What they held is lost.
  void move_to(BufferPlaces places) { places_ = std::move(places), origin_ = {}; }
  void start_at(Origin origin) { origin_ = origin; }

  // Null for kAbsent.
  float* buffer(int index) const {
    if (index == kAbsent) return nullptr;
    const auto [width, scope, logit_rows] = network_.buffers.at(index);
    const size_t first = scope != 0 ? 0 : logit_rows ? origin_.logit_row : origin_.row;
    return floats(places_.buffers[index]) + first * width;
  }
  float* log_totals() const { return floats(places_.log_totals); }
  BlockChoice selection() const {
    return {reinterpret_cast<uint32_t*>(memory_ + places_.selection),
            BlockChoice::words_for(sizes_.demands.context)};
  }
  uint8_t* staging() const { return memory_ + places_.staging; }
  std::span<uint8_t> scratch() const { return {memory_ + places_.scratch, memory_ + places_.end}; }
  int staged_pages() const { return lesser(places_.staged_pages, sizes_.demands.staged_pages); }

 private:
  float* floats(size_t offset) const { return reinterpret_cast<float*>(memory_ + offset); }

  const Network& network_;
  const Sizes& sizes_;
  uint8_t* const memory_;
  BufferPlaces places_;
  Origin origin_;
};

}  // namespace ntx
