// A model as the planner has placed it.
#pragma once

#include "experts/layout.h"
#include "graph/sizes.h"

namespace ntx {

// Weights that leave VRAM together when a borrower needs it: a matrix's tier A, or some slots of a pool.
struct Loan {
  int matrix = kAbsent, pool = kAbsent, slots = 0;
};

struct ModelLayout {
  Network network;
  Limits limits;
  std::vector<MatrixLayout> matrices;       // those of experts are in no tier of their own
  std::vector<std::vector<float>> vectors;  // small enough to be in tier A always
  StreamOptions stream;
  ExpertOptions experts;
  std::array<std::vector<Loan>, kBorrowers> loans;  // in the order in which they are made
  bool drops_chunk_loans = false;                   // what a long pass displaces is left to the drive

  bool drops(Borrower borrower) const {
    return borrower == kContext ? limits.drops_for_context : borrower == kLongPass && drops_chunk_loans;
  }
  // Null for kAbsent.
  const float* host_vector(int index) const { return index == kAbsent ? nullptr : vectors.at(index).data(); }
  const Embed& embed() const { return std::get<Embed>(network.operations.at(0)); }
  ExpertLayout expert_layout() const;
  std::vector<size_t> loan_sizes(Borrower borrower) const;
};

// Returns its argument, once it is sure that no kernel would reach outside a buffer.
ModelLayout checked_layout(ModelLayout layout, const Device& device);

}  // namespace ntx
