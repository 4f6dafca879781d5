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
  kGuessed,   // only on an idle drive, so that a wrong one holds up little
};

// Reads experts into slots.
class ExpertReader {
 public:
  struct Order {
    ExpertShape shape;
    uint8_t* slot;
    std::exception_ptr error = nullptr;
    std::atomic<bool> done{false};
  };

  ExpertReader(Source& source, const StreamOptions& options, Trace& trace);
  ~ExpertReader();

  std::shared_ptr<Order> start(const ExpertShape& shape, uint8_t* slot, Urgency urgency);
  // False if the read has begun.
  bool cancel(const std::shared_ptr<Order>& order);
  // Until it is done, well or badly. Throws if that takes too long.
  void wait(const Order& order);

 private:
  void work(const char* track);
  void stop();
  // Of the order that may start now, if there is one.
  std::optional<Urgency> next() const;

  Source& source_;
  const StreamOptions options_;
  Trace& trace_;
  std::mutex mutex_;
  std::condition_variable ordered_, finished_;
  std::deque<std::shared_ptr<Order>> waiting_[3];  // by urgency
  int under_way_ = 0;
  bool stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace ntx
