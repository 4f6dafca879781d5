#include "experts/reader.h"

namespace ntx {
namespace {

constexpr const char* kTracks[] = {"experts 1", "experts 2", "experts 3", "experts 4",
                                   "experts 5", "experts 6", "experts 7", "experts 8"};

}  // namespace

ExpertReader::ExpertReader(Source& source, const StreamOptions& options, Trace& trace)
    : source_(source), options_(options), trace_(trace) {
  try {
    for (const char* track : kTracks) workers_.emplace_back([this, track] { work(track); });
  } catch (...) {
    stop();
    throw;
  }
}

ExpertReader::~ExpertReader() { stop(); }

void ExpertReader::stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  ordered_.notify_all();
}

std::shared_ptr<ExpertReader::Order> ExpertReader::start(const ExpertShape& shape, uint8_t* slot,
                                                         Urgency urgency) {
  const std::shared_ptr<Order> order(new Order{shape, slot});
  {
    const std::lock_guard lock(mutex_);
    waiting_[int(urgency)].push_back(order);
  }
  ordered_.notify_one();
  return order;
}

bool ExpertReader::cancel(const std::shared_ptr<Order>& order) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(waiting_, [&](auto& orders) { return std::erase(orders, order) > 0; });
}

std::optional<Urgency> ExpertReader::next() const {
  for (const Urgency urgency : {Urgency::kNeeded, Urgency::kForeseen, Urgency::kGuessed}) {
    if (!waiting_[int(urgency)].empty() && (urgency != Urgency::kGuessed || under_way_ == 0)) return urgency;
  }
  return std::nullopt;
}

void ExpertReader::wait(const Order& order) {
  std::unique_lock lock(mutex_);
  if (!finished_.wait_for(lock, options_.timeout, [&] { return order.done.load(); }))
    throw options_.stalled(source_);
}

void ExpertReader::work(const char* track) {
  std::unique_lock lock(mutex_);
  for (;;) {
    ordered_.wait(lock, [&] { return stopping_ || next(); });
    if (stopping_) return;
    const bool needed = next() == Urgency::kNeeded;
    auto& queue = waiting_[int(*next())];
    const std::shared_ptr<Order> order = queue.front();
    queue.pop_front();
    ++under_way_;
    lock.unlock();
    try {
      std::vector<Read> reads;
      for (int part = 0; part < kExpertParts; ++part) {
        if (order->shape.range(part).bytes > 0)
          reads.push_back({order->shape.range(part), order->slot + order->shape.start(part)});
      }
      options_.stumble(nullptr);
      trace_.time(track, needed ? "read" : "predicted read", order->shape.bytes(), nullptr,
                  [&] { source_.read(reads); });
      order->shape.align(order->slot);
    } catch (...) {
      order->error = std::current_exception();
    }
    lock.lock();
    --under_way_;
    order->done = true;
    finished_.notify_all();
  }
}

}  // namespace ntx
