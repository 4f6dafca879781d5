// A mixture's experts, as the planner has placed them.
#pragma once

#include <array>

#include "state/loans.h"
#include "stream/matrix.h"
#include "stream/streamer.h"

namespace ntx {

// Layers whose experts compete for the same slots.
struct ExpertPool {
  std::vector<int> layers;
  int device_slots = 0, host_slots = 0;
};

// Bytes of weights per second, while the CPU multiplies them by so many rows and the link copies others.
struct SharedRates {
  int rows = 0;
  double cpu = 0, link = 0;
};

struct ExpertOptions {
  std::vector<ExpertPool> pools;
  // On the device, for experts that pass through it. With none, a CPU computes on those in RAM in place.
  size_t transit_bytes = 0;
  size_t landing_bytes = 0;        // on the device too, for experts that the drive writes there
  std::vector<SharedRates> rates;  // by rising rows; with none, the CPU does not help a device
  int predicted = 0;               // how many of a later layer's experts are read ahead
  int predicted_layers = 1;        // and of how many layers
  size_t guessed_bytes = 0;        // at most so many of such an expert at a time; 0 for all
  std::vector<float> usage;        // the part of earlier rows that chose each expert, if any are known
  int64_t usage_rows = 0;
};

// Some of a pool's slots on the device, which are in RAM or gone while their loan is out.
struct SlotLoan {
  Borrower borrower;
  int loan, pool, slots;
};

// Only routed layers count here, and experts are numbered through all of them.
struct ExpertLayout {
  int experts = 0, active = 0;
  std::vector<std::array<MatrixLayout, kExpertParts>>
      layers;  // each matrix has all its experts' rows in turn
  ExpertOptions options;
  StreamOptions stream;
  std::vector<SlotLoan> loans;
  std::vector<int> runs = {};  // of each layer, in one pass

  int layer_count() const { return int(layers.size()); }
};

}  // namespace ntx
