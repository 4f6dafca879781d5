#pragma once

#include <span>
#include <vector>

#include "core/rowwise.h"

namespace ntx {

// Formulas that follow one another, and need no barrier between them: whatever two of them both touch, they
// touch in the same row and part. One launch can then take each part through them all.
class RowChain {
 public:
  // In a pass of so many rows.
  bool can_take(const RowWork& work, int rows) const;
  void add(const RowWork& work) { links_.push_back(work); }
  void clear() { links_.clear(); }
  std::span<const RowWork> links() const { return links_; }

 private:
  std::vector<RowWork> links_;
};

}  // namespace ntx
