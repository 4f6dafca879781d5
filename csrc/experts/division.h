#pragma once

#include "experts/shape.h"

namespace ntx {

// How a layer's experts in RAM are shared out, in the order in which they were given: the link copies the
// first ones whole; for the next ones the CPU expands while the link copies down; the CPU does the rest
// alone.
struct Division {
  int copied = 0, split = 0;
  double link_seconds = 0;
};

// What the CPU may take of them.
struct CpuTerms {
  int least_copied = 0, most_split = 0;
  size_t awaited_bytes = 0;  // that cross the link before it can start
};

// Chooses the division that ends soonest, and keeps account of the link's time.
class Divider {
 public:
  explicit Divider(std::vector<SharedRates> rates) : rates_(std::move(rates)) {}

  // `counts` are the experts' rows, falling. The link is busy for the first `backlog` seconds.
  Division soonest(const ExpertShape& shape, std::span<const int> counts, CpuTerms terms,
                   double backlog) const;
  // The same for now, and books the link.
  Division divide(const ExpertShape& shape, std::span<const int> counts, CpuTerms terms);
  // Of copies that the next layer's have to wait for.
  void sent_ahead(size_t bytes);
  // Promotions get a small part of the link's time, and half of what demand leaves idle.
  bool can_promote(size_t slot_bytes);
  void promoted(size_t bytes);
  double link_seconds(size_t bytes) const;

 private:
  double cpu_rate(int rows) const;

  const std::vector<SharedRates> rates_;
  double link_free_at_ = 0, credited_at_ = host_stamp()();
  double demand_seconds_ = 0, ahead_seconds_ = 0, credit_ = 0;
};

}  // namespace ntx
