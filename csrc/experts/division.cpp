#include "experts/division.h"

#include <algorithm>

namespace ntx {
namespace {

constexpr double kUnmeasuredLinkRate = 12e9;
constexpr double kCopySeconds = 3e-6;  // to start one
// What is left for the device to do once the last of something has arrived.
constexpr double kAfterWhole = 15e-6, kAfterSplit = 8e-6;
constexpr double kLoopSeconds = 4e-6;  // of each loop of the CPU's threads, beside its work
constexpr double kPromotionShare = 0.04;

}  // namespace

double Divider::cpu_rate(int rows) const {
  for (const SharedRates& rates : rates_) {
    if (rows <= rates.rows) return rates.cpu;
  }
  return rates_.back().cpu * rates_.back().rows / rows;
}

double Divider::link_seconds(size_t bytes) const {
  return kCopySeconds + double(bytes) / (rates_.empty() ? kUnmeasuredLinkRate : rates_[0].link);
}

Division Divider::soonest(const ExpertShape& shape, std::span<const int> counts, CpuTerms terms,
                          double backlog) const {
  const int size = int(counts.size());
  const size_t down_bytes = shape.range(kDown).bytes;
  const double whole = link_seconds(shape.bytes());
  Division best{size, 0, size * whole};
  if (terms.least_copied >= size || rates_.empty()) return best;
  const double start = terms.awaited_bytes > 0 ? link_seconds(terms.awaited_bytes) : 0;
  std::vector<double> per_byte(size + 1);  // the CPU's seconds, for all experts from each one on
  for (int i = size - 1; i >= 0; --i) per_byte[i] = per_byte[i + 1] + 1 / cpu_rate(counts[i]);
  double earliest = backlog + best.link_seconds + kAfterWhole;
  for (int copied = terms.least_copied; copied < size; ++copied) {
    for (int split = 0; split <= lesser(terms.most_split, size - copied); ++split) {
      const double link = copied * whole + (split > 0 ? split * link_seconds(down_bytes) : 0);
      const double cpu = start + per_byte[copied] * double(shape.bytes() - down_bytes) +
                         per_byte[copied + split] * double(down_bytes) +
                         (copied + split < size ? 4 : 2) * kLoopSeconds;
      const double device = link > 0 ? backlog + link : 0;
      const double end = split > 0 ? greater(cpu, device) + kAfterSplit : greater(cpu, device + kAfterWhole);
      if (end < earliest) earliest = end, best = {copied, split, link};
    }
  }
  return best;
}

Division Divider::divide(const ExpertShape& shape, std::span<const int> counts, CpuTerms terms) {
  const double now = host_stamp()(), backlog = std::clamp(link_free_at_ - now, 0.0, ahead_seconds_);
  const Division best = soonest(shape, counts, terms, backlog);
  link_free_at_ = now + backlog + best.link_seconds;
  ahead_seconds_ = best.link_seconds > 0 ? 0 : backlog;  // the layer waits for all that is queued before it
  demand_seconds_ += best.link_seconds;
  return best;
}

bool Divider::can_promote(size_t slot_bytes) {
  const double now = host_stamp()(), elapsed = now - credited_at_, cost = 2 * link_seconds(slot_bytes);
  credited_at_ = now;
  const double busy = lesser(elapsed, demand_seconds_);
  demand_seconds_ = 0;
  credit_ = lesser(2 * cost, credit_ + kPromotionShare * elapsed + (elapsed - busy) / 2);
  return credit_ >= cost;
}

void Divider::promoted(size_t bytes) {
  credit_ -= link_seconds(bytes);
  sent_ahead(bytes);
}

void Divider::sent_ahead(size_t bytes) {
  ahead_seconds_ += link_seconds(bytes);
  link_free_at_ = greater(link_free_at_, host_stamp()()) + link_seconds(bytes);
}

}  // namespace ntx
