#include "experts/reader.h"

#include <utility>

namespace ntx {
namespace {

constexpr const char* kTracks[] = {"experts 1", "experts 2", "experts 3", "experts 4",
                                   "experts 5", "experts 6", "experts 7", "experts 8"};

// What is left of an order. With `most` above 0, only the next of the equal pieces of one matrix.
std::vector<Read> next_reads(const ExpertReader::Order& order, size_t most) {
  std::vector<Read> reads;
  size_t to_skip = order.bytes_read;
  for (int part = 0; part < kExpertParts; ++part) {
    const FileRange& whole = order.shape.range(part);
    const size_t skipped = lesser(to_skip, whole.bytes);
    to_skip -= skipped;
    if (skipped == whole.bytes) continue;
    Read read{{whole.file, whole.offset + skipped, whole.bytes - skipped},
              order.slot + order.shape.start(part) + (whole.skew() + skipped) / kBlock * kBlock};
    if (most > 0) {
      const size_t left = read.range.skew() + read.range.bytes;
      read.range.bytes =
          lesser(left, round_up(ceil_div(left, ceil_div(left, most)), kBlock)) - read.range.skew();
      return {read};
    }
    reads.push_back(read);
  }
  return reads;
}

}  // namespace

ExpertReader::ExpertReader(Source& source, const ExpertLayout& layout, Trace& trace)
    : source_(source), options_(layout.stream), guessed_bytes_(layout.options.guessed_bytes), trace_(trace) {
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
  const std::shared_ptr<Order> order(new Order{shape, slot, urgency});
  std::unique_lock lock(mutex_);
  waiting_[int(urgency)].push_back(order);
  const bool may_start = next().has_value();
  lock.unlock();
  if (may_start) ordered_.notify_one();
  return order;
}

void ExpertReader::set_urgency(const std::shared_ptr<Order>& order, Urgency urgency) {
  const std::lock_guard lock(mutex_);
  const Urgency former = std::exchange(order->urgency, urgency);
  if (former == urgency || !std::erase(waiting_[int(former)], order)) return;
  waiting_[int(urgency)].push_back(order);
  if (next()) ordered_.notify_one();
}

bool ExpertReader::cancel(const std::shared_ptr<Order>& order) {
  const std::lock_guard lock(mutex_);
  return std::erase(waiting_[int(order->urgency)], order) > 0;
}

std::optional<Urgency> ExpertReader::next() const {
  for (const Urgency urgency : {Urgency::kNeeded, Urgency::kForeseen, Urgency::kGuessed}) {
    if (!waiting_[int(urgency)].empty() && (urgency != Urgency::kGuessed || under_way_ == 0)) return urgency;
  }
  return std::nullopt;
}

void ExpertReader::wait(const std::shared_ptr<Order>& order) {
  if (order->done) return;
  set_urgency(order, Urgency::kNeeded);
  std::unique_lock lock(mutex_);
  if (!finished_.wait_for(lock, options_.timeout, [&] { return order->done.load(); }))
    throw options_.stalled(source_);
}

void ExpertReader::read_on(Order& order, Urgency urgency, const char* track) {
  const std::vector<Read> reads = next_reads(order, urgency == Urgency::kGuessed ? guessed_bytes_ : 0);
  size_t bytes = 0;
  for (const Read& read : reads) bytes += read.range.bytes;
  options_.stumble(nullptr);
  trace_.time(track, urgency == Urgency::kNeeded ? "read" : "predicted read", bytes, nullptr,
              [&] { source_.read(reads); });
  if ((order.bytes_read += bytes) == order.shape.bytes()) order.shape.align(order.slot);
}

void ExpertReader::work(const char* track) {
  std::unique_lock lock(mutex_);
  for (;;) {
    ordered_.wait(lock, [&] { return stopping_ || next(); });
    if (stopping_) return;
    const Urgency urgency = *next();
    const std::shared_ptr<Order> order = waiting_[int(urgency)].front();
    waiting_[int(urgency)].pop_front();
    ++under_way_;
    lock.unlock();
    try {
      read_on(*order, urgency, track);
    } catch (...) {
      order->error = std::current_exception();
    }
    lock.lock();
    --under_way_;
    if (order->error || order->bytes_read == order->shape.bytes()) {
      order->done = true;
      finished_.notify_all();
    } else {
      waiting_[int(order->urgency)].push_front(order);
    }
  }
}

}  // namespace ntx
