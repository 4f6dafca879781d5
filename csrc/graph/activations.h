#pragma once

#include "graph/sizes.h"

namespace ntx {

// Where a network's buffers lie on the device. A long pass spreads them over more memory.
class Activations {
 public:
  Activations(uint8_t* memory, const Sizes& sizes) : sizes_(sizes), memory_(memory), places_(sizes.own) {}

  int rows() const { return places_.rows; }
  bool stages() const { return places_.stages; }
  // What they held is lost.
  void move_to(BufferPlaces places) { places_ = std::move(places); }

  // Null for kAbsent.
  float* buffer(int index) const { return index == kAbsent ? nullptr : floats(places_.buffers.at(index)); }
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

  const Sizes& sizes_;
  uint8_t* const memory_;
  BufferPlaces places_;
};

}  // namespace ntx
