#pragma once

#include "core/host_memory.h"
#include "graph/layout.h"
#include "stream/loader.h"

namespace ntx {

// Tiers A and B of all that every pass reads.
class Weights {
 public:
  // The matrices are there once the loader has run.
  Weights(Device& device, const ModelLayout& layout, const LoansByBorrower& loans, Loader& loader);

  // In pinned RAM while it is lent, or null if it is then left to the drive.
  uint8_t* tier_a(int matrix) const;
  bool is_lent(int matrix) const {
    return places_[matrix].loans && places_[matrix].loan < places_[matrix].loans->lent();
  }
  const uint8_t* tier_b(int matrix) const { return host_memory_->data() + places_[matrix].b; }
  // Null for kAbsent.
  const float* vector(int index) const;

 private:
  struct Place {
    size_t a = 0, b = 0;
    const Loans* loans = nullptr;  // that have tier A, if it can be lent
    int loan = 0;
  };

  std::vector<Place> places_;
  std::vector<size_t> vector_places_;
  std::unique_ptr<Memory> device_memory_;
  std::unique_ptr<HostMemory> host_memory_;
  std::vector<std::unique_ptr<Memory>> pins_;
};

}  // namespace ntx
