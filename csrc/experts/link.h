#pragma once

#include "core/trace.h"

namespace ntx {

// Copies between RAM and the device. A ticket stands for all copies up to some point; 0 for none.
class Link {
 public:
  using Ticket = uint64_t;

  Link(Device& device, Trace& trace) : trace_(trace), queue_(device.create_link_queue()) {
    for (std::unique_ptr<Fence>& fence : fences_) fence = device.create_fence();
  }

  Queue& queue() { return *queue_; }
  void copy(const char* name, uint8_t* to, const uint8_t* from, size_t bytes) {
    trace_.time("link", name, bytes, queue_.get(), [&] { queue_->copy(to, from, bytes); });
  }
  Ticket mark() {
    queue_->signal(fence(++marked_));
    return marked_;
  }
  void wait_on_host(Ticket ticket) {
    if (ticket <= finished_) return;
    fence(ticket).wait_on_host();
    finished_ = ticket;
  }
  Ticket latest() const { return marked_; }
  // `consumer` is always the same queue.
  void order(Queue& consumer, Ticket ticket) {
    if (ticket <= greater(finished_, ordered_)) return;
    consumer.wait(fence(ticket));
    ordered_ = ticket;
  }

 private:
  static constexpr int kFences = 256;

  // One that has been used again stands for a later point, which does no harm.
  Fence& fence(Ticket ticket) { return *fences_[ticket % kFences]; }

  Trace& trace_;
  std::unique_ptr<Queue> queue_;
  std::unique_ptr<Fence> fences_[kFences];
  Ticket marked_ = 0, finished_ = 0, ordered_ = 0;
};

}  // namespace ntx
