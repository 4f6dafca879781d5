#include "stream/streamer.h"

#include <cstdio>
#include <random>
#include <thread>

#include "core/host_memory.h"

namespace ntx {
namespace {

// With a second piece under way, the drive's queue does not run dry as the first one ends.
constexpr const char* kReaders[] = {"drive 1", "drive 2"};
constexpr size_t kRingAlignment = 2 * kMiB;

}  // namespace

Streamer::Streamer(Device& device, Source& source, const StreamOptions& options, Trace& trace)
    : source_(source), trace_(trace), options_(options), copy_queue_(device.create_link_queue()) {
  require(options.slot_bytes % kBlock == 0 && options.slot_bytes > 2 * kBlock, "slots are whole blocks");
  const auto device_ring = [&](std::unique_ptr<Memory>& memory, int slots) {
    // The device's allocator aligns anything of this size to 2 MiB.
    memory = device.allocate(round_up(slots * options.slot_bytes, kRingAlignment));
  };
  if (options.copy_slots > 0) {
    device_ring(copy_memory_, options.copy_slots);
    copy_ring_.emplace(device, copy_memory_->data(), options.copy_slots, options.slot_bytes);
  }
  if (options.read_slots > 0) {
    if (source.writes_device_memory()) {
      device_ring(read_memory_, options.read_slots);
    } else {
      read_memory_ = std::make_unique<PinnedMemory>(device, options.read_slots * options.slot_bytes,
                                                    HostMemory::Pages::kReservedFirst);
    }
    attachment_ = source.attach(*read_memory_);
    read_ring_.emplace(device, read_memory_->data(), options.read_slots, options.slot_bytes);
  }
}

Streamer::~Streamer() {
  try {
    stop();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ntx: %s\n", error.what());
  }
}

bool Streamer::copied(const Piece& piece) const {
  return copy_ring_ && (piece.pinned || !source_.writes_device_memory());
}

void Streamer::stop() {
  if (copy_ring_) copy_ring_->stop();
  if (read_ring_) read_ring_->stop();
  for (const std::future<void>& worker : workers_) {
    if (worker.wait_for(options_.timeout) != std::future_status::ready) throw options_.stalled(source_);
  }
  workers_.clear();
  copy_queue_->synchronize();
}

void Streamer::start(std::vector<Piece> round) {
  stop();
  if (copy_ring_) copy_ring_->reset();
  if (read_ring_) read_ring_->reset();
  round_ = std::move(round);
  next_piece_ = 0;
  next_read_ = 0;

  std::vector<Piece> reads, copies;
  for (const Piece& piece : round_) {
    require(piece.range.bytes <= options_.piece_bytes(), "a piece must fit a slot");
    require(piece.pinned ? copy_ring_.has_value() : read_ring_.has_value(), "a streamed tier needs its ring");
    if (!piece.pinned) reads.push_back(piece);
    if (copied(piece)) copies.push_back(piece);
  }
  for (const char* track : kReaders) {
    if (!reads.empty())
      workers_.push_back(std::async(std::launch::async, &Streamer::read_ahead, this, reads, track));
  }
  if (!copies.empty())
    workers_.push_back(std::async(std::launch::async, &Streamer::copy_ahead, this, copies));
}

void Streamer::read_ahead(const std::vector<Piece>& pieces, const char* track) {
  uint64_t turn = 0;
  try {
    for (;;) {
      turn = next_read_++;
      const Read read{pieces[turn % pieces.size()].range, read_ring_->claim(turn, nullptr)};
      options_.stumble(nullptr);
      trace_.time(track, "read", read.range.bytes, nullptr, [&] { source_.read({&read, 1}); });
      read_ring_->publish(turn, nullptr);
    }
  } catch (const Ring::Stopped&) {
  } catch (...) {
    read_ring_->fail(turn, std::current_exception());
  }
}

void Streamer::copy_ahead(const std::vector<Piece>& pieces) {
  uint64_t turn = 0;
  try {
    for (;; ++turn) {
      const Piece& piece = pieces[turn % pieces.size()];
      uint8_t* slot = copy_ring_->claim(turn, copy_queue_.get());
      const uint8_t* from = piece.pinned;
      if (!from) from = read_ring_->acquire(*copy_queue_, Ring::Deadline::max()) + piece.range.skew();
      options_.stumble(copy_queue_.get());
      trace_.time("link", "copy", piece.range.bytes, copy_queue_.get(),
                  [&] { copy_queue_->copy(slot, from, piece.range.bytes); });
      copy_ring_->publish(turn, copy_queue_.get());
      if (!piece.pinned) read_ring_->release(*copy_queue_);
    }
  } catch (const Ring::Stopped&) {
  } catch (...) {
    copy_ring_->fail(turn, std::current_exception());
  }
}

const uint8_t* Streamer::acquire(Queue& queue) {
  const Piece& piece = round_[next_piece_];
  Ring& ring = copied(piece) ? *copy_ring_ : *read_ring_;
  const uint8_t* slot = ring.acquire(queue, std::chrono::steady_clock::now() + options_.timeout);
  if (!slot) throw options_.stalled(source_);
  options_.stumble(&queue);
  return copied(piece) ? slot : slot + piece.range.skew();
}

void Streamer::release(Queue& queue) {
  (copied(round_[next_piece_]) ? copy_ring_ : read_ring_)->release(queue);
  next_piece_ = (next_piece_ + 1) % round_.size();
}

void Streamer::deliver(std::span<const Delivery> deliveries, Queue& queue) {
  std::vector<Piece> pieces;
  std::vector<uint8_t*> places;
  for (const auto& [range, to] : deliveries) {
    for (size_t at = 0; at < range.bytes; at += options_.piece_bytes()) {
      pieces.push_back({{range.file, range.offset + at, lesser(options_.piece_bytes(), range.bytes - at)}});
      places.push_back(to + at);
    }
  }
  start(pieces);
  for (size_t i = 0; i < pieces.size(); ++i) {
    queue.copy(places[i], acquire(queue), pieces[i].range.bytes);
    release(queue);
  }
  queue.synchronize();
  stop();
  source_.check_unchanged();
}

Error StreamOptions::stalled(const Source& source) const {
  return Error("No weights arrived from the '" + source.name() + "' source for " +
               std::to_string(timeout.count()) + " ms. Check the drive and the kernel log.");
}

// Delays only now and then, so that either side of a ring is sometimes far ahead of the other.
void StreamOptions::stumble(Queue* queue) const {
  if (jitter.count() == 0) return;
  thread_local std::minstd_rand random{std::random_device{}()};
  if (random() % 4 != 0) return;
  const std::chrono::microseconds pause{random() % jitter.count()};
  queue ? queue->delay(pause) : std::this_thread::sleep_for(pause);
}

}  // namespace ntx
