#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "core/trace.h"
#include "experts/shape.h"

namespace ntx {

// Reads experts into slots. A read that is only predicted starts when no needed one waits.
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

  std::shared_ptr<Order> start(const ExpertShape& shape, uint8_t* slot, bool needed);
  // False if the read has begun.
  bool cancel(const std::shared_ptr<Order>& order);
  // Until it is done, well or badly. Throws if that takes too long.
  void wait(const Order& order);

 private:
  void work(const char* track);
  void stop();

  Source& source_;
  const StreamOptions options_;
  Trace& trace_;
  std::mutex mutex_;
  std::condition_variable ordered_, finished_;
  std::deque<std::shared_ptr<Order>> needed_, predicted_;
  bool stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace ntx
