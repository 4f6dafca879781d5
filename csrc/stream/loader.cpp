#include "stream/loader.h"

#include <sys/mman.h>

#include <atomic>
#include <future>

#include "core/error.h"
#include "core/host_memory.h"

namespace ntx {
namespace {

constexpr size_t kBatchBytes = 16 * kMiB;
constexpr int kPinners = 4;

// Most of the time that pinning takes goes to page faults. Inside the driver they come one at a time, and
// hold up the uploads to tier A.
void populate(uint8_t* start, size_t bytes) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  // EINVAL: so do kernels before 5.14, which only costs speed.
  if (madvise(start, bytes, kPopulateWrite) != 0 && errno != EINVAL && errno != EINTR)
    throw system_failure("Cannot get RAM for tier B");
}

// Tasks on threads of their own. The first failure, or leaving the scope, tells the others to give up.
class Crew {
 public:
  ~Crew() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }

  void add(std::function<void()> task) {
    tasks_.push_back(std::async(std::launch::async, [this, task = std::move(task)] {
      try {
        task();
      } catch (...) {
        cancelled_ = true;
        throw;
      }
    }));
  }

  void wait(const std::function<void()>& meanwhile) {
    for (std::future<void>& task : tasks_) {
      while (task.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) meanwhile();
      task.get();
    }
  }

 private:
  std::atomic<bool> cancelled_{false};
  std::vector<std::future<void>> tasks_;
};

}  // namespace

Loader::Loader(Device& device, Source& source, size_t slot_bytes)
    : device_(device), source_(source), buffer_bytes_(lesser(kBatchBytes, slot_bytes)) {}

void Loader::to_device(FileRange range, uint8_t* target) { add(range, target, buffer_bytes_, for_device_); }

void Loader::to_host(FileRange range, uint8_t* target) { add(range, target, kBatchBytes, for_host_); }

void Loader::pin(uint8_t* start, size_t bytes, std::unique_ptr<Memory>& pin) {
  pins_.push_back({start, bytes, &pin});
}

// Cuts on block boundaries, so that no two chunks write the same block.
void Loader::add(FileRange range, uint8_t* target, size_t limit, std::vector<Batch>& batches) {
  total_ += range.bytes;
  while (range.bytes > 0) {
    if (batches.empty() || batches.back().padded_bytes == limit) batches.emplace_back();
    Batch& batch = batches.back();
    const FileRange part{range.file, range.offset,
                         lesser(range.bytes, limit - batch.padded_bytes - range.skew())};
    batch.chunks.push_back({part, target});
    batch.padded_bytes += part.padded_bytes();
    range.offset += part.bytes, range.bytes -= part.bytes, target += part.bytes;
  }
}

size_t Loader::load(const Batch& batch, uint8_t* buffer, Queue* queue) {
  std::vector<Read> reads;
  size_t bytes = 0;
  for (const auto& [range, target] : batch.chunks) {
    reads.push_back({range, queue ? buffer : target - range.skew()});
    if (queue) buffer += range.padded_bytes();
    bytes += range.bytes;
  }
  source_.read(reads);
  if (!queue) return bytes;
  for (size_t i = 0; i < reads.size(); ++i) {
    queue->copy(batch.chunks[i].target, reads[i].blocks + reads[i].range.skew(), reads[i].range.bytes);
  }
  queue->synchronize();
  return bytes;
}

double Loader::run(const Progress& progress) {
  const auto start = std::chrono::steady_clock::now();
  std::atomic<size_t> next_a{0}, next_b{0}, next_pin{0}, done{0};
  Crew crew;
  for (int pinner = 0; pinner < kPinners; ++pinner) {
    crew.add([&] {
      for (size_t i; !crew.cancelled() && (i = next_pin++) < pins_.size();) {
        populate(pins_[i].start, pins_[i].bytes);
        *pins_[i].result = device_.pin(pins_[i].start, pins_[i].bytes);
      }
    });
  }
  for (int loader = 0; loader < kLoaders; ++loader) {
    crew.add([&] {
      if (!for_device_.empty()) {
        const PinnedMemory buffer(device_, buffer_bytes_);
        const std::unique_ptr<Queue> queue = device_.create_queue();
        for (size_t i; !crew.cancelled() && (i = next_a++) < for_device_.size();) {
          done += load(for_device_[i], buffer.data(), queue.get());
        }
      }
      for (size_t i; !crew.cancelled() && (i = next_b++) < for_host_.size();)
        done += load(for_host_[i], nullptr, nullptr);
    });
  }
  crew.wait([&] { progress(done, total_); });
  progress(total_, total_);
  source_.check_unchanged();
  return double(total_) / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace ntx
