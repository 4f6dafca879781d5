#pragma once

#include <functional>
#include <vector>

#include "stream/source.h"

namespace ntx {

// Called now and then with the bytes loaded so far and in all. It may throw to give up.
using Progress = std::function<void(size_t done, size_t total)>;

// Fills tiers A and B. Tier A goes first, through buffers, while other threads pin tier B. Tier B is then
// read in place.
class Loader {
 public:
  // While it runs, it holds kLoaders buffers of at most a slot each in pinned memory.
  static constexpr int kLoaders = 4;
  // Host memory is pinned in parts of about this size. No copy may span two of them.
  static constexpr size_t kPinBytes = 512 * kMiB;

  Loader(Device& device, Source& source, size_t slot_bytes);

  void to_device(FileRange range, uint8_t* target);
  // The whole blocks around `target`, which has the range's skew, are overwritten.
  void to_host(FileRange range, uint8_t* target);
  // `pin` gets the registration.
  void pin(uint8_t* start, size_t bytes, std::unique_ptr<Memory>& pin);
  // Returns the bytes that it loaded in a second.
  double run(const Progress& progress);

 private:
  struct Chunk {
    FileRange range;
    uint8_t* target;
  };
  // Small chunks are read together, or the drive would wait for each.
  struct Batch {
    std::vector<Chunk> chunks;
    size_t padded_bytes = 0;
  };
  struct Pin {
    uint8_t* start;
    size_t bytes;
    std::unique_ptr<Memory>* result;
  };

  void add(FileRange range, uint8_t* target, size_t limit, std::vector<Batch>& batches);
  // Through `buffer` and `queue`, if there are such. Returns the bytes loaded.
  size_t load(const Batch& batch, uint8_t* buffer, Queue* queue);

  Device& device_;
  Source& source_;
  const size_t buffer_bytes_;
  std::vector<Batch> for_device_, for_host_;
  std::vector<Pin> pins_;
  size_t total_ = 0;
};

}  // namespace ntx
