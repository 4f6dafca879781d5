#include "state/loans.h"

#include <algorithm>

#include "core/error.h"

namespace ntx {
namespace {

std::vector<size_t> starts_of(std::span<const size_t> sizes) {
  std::vector<size_t> starts{0};
  for (const size_t bytes : sizes) starts.push_back(starts.back() + round_up(bytes, kBlock));
  return starts;
}

}  // namespace

Loans::Loans(Device& device, Loader& loader, std::span<const size_t> sizes, Terms terms, size_t own_bytes)
    : terms_(terms),
      starts_(starts_of(sizes)),
      own_on_device_(terms == Terms::kTrade ? 0 : own_bytes),
      device_memory_(device.allocate(own_on_device_ + starts_.back() + kOverread)),
      host_memory_(device, terms == Terms::kTrade ? own_bytes : keeps_weights() * starts_.back()) {
  require(terms != Terms::kTrade || starts_.back() <= own_bytes,
          "no more is lent than the borrower has in RAM");
  for (size_t start = 0, end; start < host_memory_.size(); start = end) {
    // No registration may end within a loan, which the link copies from.
    const auto next = std::ranges::lower_bound(starts_, start + Loader::kPinBytes);
    end = lesser(host_memory_.size(), next == starts_.end() ? start + Loader::kPinBytes : *next);
    loader.pin(in_ram(start), end - start, pins_.emplace_back());
  }
}

size_t Loans::room_for(std::span<const size_t> sizes) { return starts_of(sizes).back(); }

int Loans::needed_for(size_t bytes) const {
  const auto enough = std::ranges::lower_bound(starts_, bytes - lesser(bytes, own_on_device_));
  require(enough != starts_.end(), "the loans are too few for their borrower");
  return int(enough - starts_.begin());
}

void Loans::finish_loading(Queue& queue) {
  for (int loan = 0; terms_ == Terms::kMirror && loan < count(); ++loan)
    queue.copy(in_ram(starts_[loan]), on_device(starts_[loan]), starts_[loan + 1] - starts_[loan]);
  queue.synchronize();
}

void Loans::lend(Executor& executor, int lent) {
  const auto [low, high] = std::minmax(starts_[lent_], starts_[lent]);
  if (terms_ == Terms::kTrade) executor.exchange({on_device(low), in_ram(low), high - low});
  for (int loan = lent; terms_ == Terms::kMirror && loan < lent_; ++loan)
    executor.queue().copy(on_device(starts_[loan]), in_ram(starts_[loan]), starts_[loan + 1] - starts_[loan]);
  lent_ = lent;
}

}  // namespace ntx
