#include "graph/drive_misses.h"

#include <algorithm>

#include "cpu/experts.h"

namespace ntx {
namespace {

constexpr double kSteeringSeconds = 400e-6;  // of a layer, beyond its kernels
// Waking up would take as long as computing a small expert. A read that outlasts this is slow anyway.
constexpr uint64_t kTurnsForRead = 4 * Spinner::kTurnsBeforeSleep;

}  // namespace

int DriveMisses::most_rows(const ExpertLayout& layout) {
  double missed_bytes = 0;  // of a row, in an average layer
  for (const ExpertPool& pool : layout.options.pools) {
    const double absent = double(pool.layers.size()) * layout.experts - pool.device_slots;
    missed_bytes += absent * layout.active / layout.experts * double(slot_bytes(layout, pool));
  }
  const SharedRates& rates = layout.options.rates[0];
  const double lost = missed_bytes / layout.layer_count() * (1 / rates.cpu - 1 / (rates.cpu + rates.link));
  return lost * kMostPickedRows <= kSteeringSeconds ? kMostPickedRows : int(kSteeringSeconds / lost);
}

DriveMisses::DriveMisses(const ExpertLayout& layout, std::span<const HostLayer> layers, ExpertCache& cache,
                         ExpertUsage& usage, ExpertCounts& counts, JobOf job_of, Trace& trace)
    : layout_(layout),
      layers_(layers),
      cache_(cache),
      usage_(usage),
      counts_(counts),
      job_of_(std::move(job_of)),
      trace_(trace),
      routes_(layout.experts, layout.active),
      guesser_(layout, cache) {
  for (int place = 0; place < kMostPickedRows * layout.active; ++place)
    row_of_place_.push_back(place / layout.active);
}

void DriveMisses::warm(cpu::Multiplier& multiplier, int layer, const std::function<bool()>& ready) {
  const ExpertWork& work = layers_[layer].on_cpu;
  std::vector<Product> products;
  for (const int index : guesser_.nearest()) {
    const int expert = layers_[layer].first_expert + index;
    if (cache_.tier(expert) != kInRam) continue;
    const ExpertJob job = job_of_(expert, cache_.in_ram(expert, true));
    for (int part = kGate; part <= (work.activation.is_gated() ? kUp : kGate); ++part)
      products.push_back({job.weights[part], work.types[part], work.ffn_width, nullptr, nullptr, 0, false});
  }
  if (!products.empty()) multiplier.warm(products, work.width, ready);
}

void DriveMisses::hold(int layer, std::span<const Pick> picks) {
  routes_.take(picks.data(), int(picks.size()) / layout_.active);
  routes_.list_chosen(layers_[layer].first_expert, waiting_);
  computed_.clear();
  cache_.hold(waiting_, {});
  for (const int expert : waiting_) {
    const ExpertTier tier = cache_.tier(expert);
    ++counts_.uses[tier];
    counts_.predicted_uses += tier == kOnDrive && cache_.has_slot_in_ram(expert);
  }
  std::erase_if(waiting_, [&](int expert) { return cache_.tier(expert) == kOnDevice; });
  std::ranges::stable_partition(waiting_, [&](int expert) { return cache_.has_slot_in_ram(expert); });
}

// Returns whether all have a slot. Those that have been computed give up theirs only if they must.
bool DriveMisses::start_reads() {
  return std::ranges::all_of(waiting_, [&](int expert) {
    if (cache_.start_read(expert, Urgency::kNeeded)) return true;
    for (const int done : std::exchange(computed_, {})) cache_.release(done, 0);
    return cache_.start_read(expert, Urgency::kNeeded);
  });
}

void DriveMisses::await_any() {
  const auto has_arrived = [&](int expert) { return cache_.has_arrived(expert); };
  if (std::ranges::any_of(waiting_, has_arrived)) return;
  require(cache_.has_slot_in_ram(waiting_[0]), "a read finds a slot");
  const double began_at = host_stamp()();
  for (Spinner spinner; std::ranges::none_of(waiting_, has_arrived); spinner.pause()) {
    if (spinner.turns() > kTurnsForRead) cache_.in_ram(waiting_[0], true);
  }
  waited_seconds_ += host_stamp()() - began_at;
}

void DriveMisses::compute_arrived(cpu::Multiplier& multiplier, const HostLayer& layer,
                                  std::span<const Pick> picks) {
  std::vector<ExpertJob> jobs;
  size_t bytes = 0;
  std::erase_if(waiting_, [&](int expert) {
    if (!cache_.has_arrived(expert)) return false;
    const ExpertJob job = job_of_(expert, cache_.in_ram(expert, true));
    for (int place = 0; place < int(picks.size()); ++place) {
      if (layer.first_expert + picks[place].expert == expert) jobs.emplace_back(job).places = {place, 1};
    }
    bytes += ExpertShape(layout_, expert).bytes();
    computed_.push_back(expert);
    return true;
  });
  counts_.cpu_bytes += int64_t(bytes);
  ExpertWork work = layer.on_cpu;
  work.host_rows = row_of_place_.data();
  trace_.time("CPU share", "experts", bytes, nullptr, [&] {
    cpu::expand(multiplier, work, jobs);
    cpu::contract(multiplier, work, jobs);
  });
}

void DriveMisses::serve(cpu::Multiplier& multiplier, int layer, std::span<const Pick> picks, int later_layers,
                        const float* logits) {
  hold(layer, picks);
  double waited = 0;
  do {
    const double began_at = host_stamp()();
    if (start_reads() && later_layers > 0)
      guesser_.read(layers_.subspan(layer + 1, std::exchange(later_layers, 0)), logits);
    if (waiting_.empty()) return;
    await_any();
    longest_wait_ = greater(longest_wait_, waited += host_stamp()() - began_at);
    compute_arrived(multiplier, layers_[layer], picks);
  } while (!waiting_.empty());
}

void DriveMisses::check_waits() const {
  if (std::chrono::duration<double>(2 * longest_wait_) > layout_.stream.timeout)
    throw layout_.stream.stalled(cache_.source());
}

void DriveMisses::observe(int layer) {
  usage_.observe(layers_[layer].first_expert / layout_.experts, routes_.counts(),
                 int(routes_.chosen().size()) / layout_.active);
}

}  // namespace ntx
