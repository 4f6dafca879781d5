#pragma once

#include <cstdint>

namespace ntx {

enum ExpertTier { kOnDevice, kInRam, kOnDrive, kExpertTiers };

// Since loading. An expert is used once in a pass or a slice of one, however many rows choose it.
struct ExpertCounts {
  int64_t rows = 0;
  int64_t uses[kExpertTiers] = {};
  int64_t predicted_uses = 0;  // of those on the drive, whose reads had begun
  int64_t cpu_bytes = 0, link_bytes = 0, drive_bytes = 0;
};

}  // namespace ntx
