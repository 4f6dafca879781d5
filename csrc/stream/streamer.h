#pragma once

#include <atomic>
#include <future>
#include <optional>
#include <vector>

#include "core/error.h"
#include "core/trace.h"
#include "stream/ring.h"
#include "stream/source.h"

namespace ntx {

struct StreamOptions {
  size_t slot_bytes = 0;  // a multiple of kBlock
  int copy_slots = 0;     // in the device's memory; with none, a CPU computes on tiers B and C in place
  int read_slots = 0;     // where tier C lands
  std::chrono::milliseconds timeout{60'000};
  // For tests: copies, reads and their consumers are held up at random for up to this long.
  std::chrono::microseconds jitter{0};

  // The most weights that fit a slot, wherever in a block they start.
  size_t piece_bytes() const { return slot_bytes - 2 * kBlock; }
  // Applies the jitter to a queue or, without one, to this thread.
  void stumble(Queue* queue) const;
  Error stalled(const Source& source) const;
};

// Rows of a matrix that travel together.
struct Piece {
  FileRange range;
  const uint8_t* pinned = nullptr;  // where tier B holds them; null in tier C
};

// Brings the same pieces to the device, in the same order, round after round. It knows nothing of passes,
// and so fetches for the next one as soon as slots come free.
//
//   tier C: drive -> read ring -> copy ring -> kernels
//   tier B:      pinned memory -> copy ring -> kernels
class Streamer {
 public:
  Streamer(Device& device, Source& source, const StreamOptions& options, Trace& trace);
  ~Streamer();

  // Drops what was fetched ahead and starts on a new round. The consumer's queue must be idle.
  void start(std::vector<Piece> round);
  // Until the next start(), nothing reads the pieces.
  void stop();

  // The next piece, which work on `queue` may read until release().
  const uint8_t* acquire(Queue& queue);
  void release(Queue& queue);

  // Instead of a round: reads the ranges to their places on the device, and stops.
  struct Delivery {
    FileRange range;
    uint8_t* to;
  };
  void deliver(std::span<const Delivery> deliveries, Queue& queue);

 private:
  bool copied(const Piece& piece) const;
  void read_ahead(const std::vector<Piece>& pieces, const char* track);
  void copy_ahead(const std::vector<Piece>& pieces);

  Source& source_;
  Trace& trace_;
  const StreamOptions options_;
  std::unique_ptr<Memory> copy_memory_, read_memory_, attachment_;
  std::optional<Ring> copy_ring_, read_ring_;
  std::unique_ptr<Queue> copy_queue_;

  std::vector<Piece> round_;
  size_t next_piece_ = 0;
  std::atomic<uint64_t> next_read_{0};
  std::vector<std::future<void>> workers_;
};

}  // namespace ntx
