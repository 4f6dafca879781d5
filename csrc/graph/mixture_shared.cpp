// The CPU's part of a layer that the calling thread steers: the experts in RAM that the fewest rows chose.
#include <algorithm>
#include <cmath>

#include "cpu/experts.h"
#include "graph/mixture.h"

namespace ntx {

// With more, a copy is done long before the CPU would be.
int Mixture::most_cpu_rows(const Limits& limits) {
  constexpr int kInLongPasses = 128;
  return limits.shared_rows > kMostPostedRows ? kInLongPasses : CpuHelper::kMaxRows;
}

// A drive's waves keep the calling thread for too long to start the CPU after them.
bool Mixture::shares() const {
  return helper_ && !is_sliced() && rows_ <= layout_.limits.shared_rows && (posts_input() || !reads_drive());
}

size_t Mixture::input_bytes() const { return sizeof(float) * rows_ * layout_.network.width(routed().input); }

// `counts` are those of experts in RAM, falling.
CpuTerms Mixture::cpu_terms(std::span<const int> counts) const {
  CpuTerms terms{int(counts.size()), 0, posts_input() ? 0 : input_bytes()};
  int places = shares() ? cpu_room(layout_.limits) * experts_.active : 0;
  for (; terms.least_copied > 0; --terms.least_copied) {
    const int count = counts[terms.least_copied - 1];
    if (count > lesser(places, most_cpu_rows(layout_.limits))) break;
    places -= count;
  }
  return terms;
}

size_t Mixture::left_to_link(std::span<const int> likeliest) const {
  if (!shares() || likeliest.empty()) return likeliest.size();
  std::vector<int> counts;
  for (const int expert : likeliest)
    counts.push_back(greater(1, int(std::lround(usage_.share(expert) * float(rows_)))));
  return divider_.soonest({experts_, likeliest[0]}, counts, cpu_terms(counts), 0).copied;
}

// The router has finished, so its input can leave beside the device's work.
void Mixture::fetch_input() {
  input_queue_->copy(host_.as<float>() + at_.values, activations_.buffer(routed().input), input_bytes());
}

Flag Mixture::start_cpu() {
  if (on_cpu_.empty()) return {};
  if (!posts_input()) input_queue_->synchronize();
  const ExpertShape shape(experts_, on_cpu_[0].expert);
  const size_t whole = on_cpu_.size() - split_.size();
  const size_t bytes = on_cpu_.size() * shape.bytes() - split_.size() * shape.range(kDown).bytes;
  counts_.cpu_bytes += int64_t(bytes);
  std::vector<ExpertJob> jobs;
  for (const Use& use : on_cpu_) jobs.push_back(job(use, cache_.in_ram(use.expert, true), true));
  return helper_->submit(
      [this, work = work(true), jobs = std::move(jobs), whole, bytes](cpu::Multiplier& multiplier) {
        trace_.time("CPU share", "experts", bytes, nullptr, [&] {
          cpu::expand(multiplier, work, jobs);
          cpu::contract(multiplier, work, std::span(jobs).first(whole));
        });
      });
}

void Mixture::finish_cpu() {
  if (on_cpu_.empty()) return;
  const size_t end = on_cpu_.back().places.first + on_cpu_.back().places.count;
  const size_t whole = downs_.jobs.empty() ? end : downs_.jobs[0].places.first;
  const ExpertWork from = work(true), to = work(false);
  std::vector<Transfer> transfers;
  if (whole > 0)
    transfers.push_back({to.outputs[kDown], from.outputs[kDown], whole * to.width * sizeof(float)});
  for (const ExpertPart part : {kGate, kUp}) {
    const size_t first = whole * to.ffn_width;
    if (end > whole && (part == kGate || to.activation.is_gated()))
      transfers.push_back({to.outputs[part] + first, from.outputs[part] + first,
                           (end - whole) * to.ffn_width * sizeof(float)});
  }
  executor_.collect(cpu_done_, transfers);
  compute(downs_, kDown);
}

}  // namespace ntx
