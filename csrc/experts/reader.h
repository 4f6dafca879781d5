#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "core/trace.h"
#include "experts/shape.h"

namespace ntx {

// When a read may start.
enum class Urgency {
  kNeeded,    // at once
  kForeseen,  // when no needed one waits
  kGuessed,   // only on an idle drive and piece by piece, so that a wrong one holds up little
  kParked,    // not until it is given another urgency
};

// Reads experts into slots.
class ExpertReader {
 public:
  struct Order {
    ExpertShape shape;
    uint8_t* slot;
    Urgency urgency;  // the reader's mutex guards it
    std::atomic<size_t> bytes_read{0};
    std::exception_ptr error = nullptr;
    std::atomic<bool> done{false};
  };

  ExpertReader(Source& source, const ExpertLayout& layout, Trace& trace);
  ~ExpertReader();

  std::shared_ptr<Order> start(const ExpertShape& shape, uint8_t* slot, Urgency urgency);
  // For what is left of it.
  void set_urgency(const std::shared_ptr<Order>& order, Urgency urgency);
  // False if it is done, or the drive is working on it.
  bool cancel(const std::shared_ptr<Order>& order);
  // Until it is done, well or badly. Throws if that takes too long.
  void wait(const std::shared_ptr<Order>& order);

 private:
  void work(const char* track);
  void read_on(Order& order, Urgency urgency, const char* track);
  void stop();
  // Of the order that may start now, if there is one.
  std::optional<Urgency> next() const;

  Source& source_;
  const StreamOptions options_;
  const size_t guessed_bytes_;
  Trace& trace_;
  std::mutex mutex_;
  std::condition_variable ordered_, finished_;
  std::deque<std::shared_ptr<Order>> waiting_[4];  // by urgency
  int under_way_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace ntx
