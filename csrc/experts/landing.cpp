#include "experts/landing.h"

namespace ntx {

Landing::Landing(Device& device, Source& source, const ExpertLayout& layout, Trace& trace)
    : memory_(device.allocate(layout.options.landing_bytes)), reader_(source, layout, trace) {
  for (const ExpertPool& pool : layout.options.pools)
    slot_bytes_ = greater(slot_bytes_, slot_bytes(layout, pool));
  require(memory_->size() >= slot_bytes_ + kOverread, "the landing holds an expert");
  fences_.resize((memory_->size() - kOverread) / slot_bytes_);
  for (std::unique_ptr<Fence>& fence : fences_) fence = device.create_fence();
  attachment_ = source.attach(*memory_);
}

void Landing::start_read(const ExpertShape& shape) {
  require(!is_full() && shape.lands_aligned(), "an expert can land");
  const size_t slot = started_ % fences_.size();
  fences_[slot]->wait_on_host();
  reading_.push_back(reader_.start(shape, memory_->data() + slot * slot_bytes_, Urgency::kNeeded));
  ++started_;
}

const uint8_t* Landing::take() {
  const std::shared_ptr order = reading_.front();
  reader_.wait(order);
  if (order->error) std::rethrow_exception(order->error);
  reading_.pop_front();
  ++taken_;
  return order->slot;
}

void Landing::release(Queue& queue) {
  for (; taken_ > 0; --taken_) queue.signal(*fences_[(started_ - reading_.size() - taken_) % fences_.size()]);
}

void Landing::settle() {
  for (; !reading_.empty(); reading_.pop_back()) {
    if (!reader_.cancel(reading_.back())) reader_.wait(reading_.back());
  }
  taken_ = 0;
}

}  // namespace ntx
