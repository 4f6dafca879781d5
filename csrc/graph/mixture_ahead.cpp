// Experts that move outside a layer's waves: before their layer has chosen, or straight from the drive to the
// device.
#include <algorithm>
#include <utility>

#include "graph/mixture.h"

namespace ntx {
namespace {

// With so many choices for each expert, a pass needs nearly all of them, and surely the likeliest.
constexpr int kChoicesForAll = 4;

}  // namespace

bool Mixture::sweeps() const { return pass_rows_ * experts_.active >= kChoicesForAll * experts_.experts; }

std::pair<std::vector<int>, size_t> Mixture::of_layer(int ahead, ExpertTier tier) const {
  std::vector<int> likeliest;
  if (!sweeps() || layer_ + ahead >= own_layers_) return {};
  for (int expert = first_expert(ahead); expert < first_expert(ahead) + experts_.experts; ++expert) {
    if (cache_.tier(expert) == tier) likeliest.push_back(expert);
  }
  std::ranges::stable_sort(likeliest, std::greater(), [&](int expert) { return usage_.chance(expert); });
  const auto unsure = std::ranges::partition_point(
      likeliest, [&](int expert) { return usage_.chance(expert) * float(pass_rows_) >= kChoicesForAll; });
  return {likeliest, unsure - likeliest.begin()};
}

double Mixture::crossings_hidden_by(double drive_rate) const {
  if (layout_.experts.rates.empty()) return 0;
  size_t bytes[kExpertTiers] = {};
  for (int expert = 0; expert < experts_.layer_count() * experts_.experts; ++expert)
    bytes[cache_.tier(expert)] += ExpertShape(experts_, expert).bytes();
  return double(bytes[kOnDrive]) / drive_rate / 2 / divider_.link_seconds(bytes[kInRam] + bytes[kOnDrive]);
}

int Mixture::layers_to_predict() const {
  if (serves_misses_) return misses_->predicted_layers(layer_);
  if (layout_.experts.predicted == 0 || picked_ || !reads_drive() || pass_rows_ > 1) return 0;
  return std::clamp(own_layers_ - layer_ - 1, 0, layout_.experts.predicted_layers);
}

// The drive goes on while the device attends. What would land in VRAM has no place to wait.
void Mixture::read_next_layer() {
  if (!reads_drive() || (landing_ && !is_sliced())) return;
  const auto [likeliest, sure] = of_layer(1, kOnDrive);
  for (const int expert : std::span(likeliest).first(sure)) {
    if (!cache_.start_read(expert, Urgency::kForeseen)) return;
  }
}

// Those that are computed next fill the transit area while the device attends.
void Mixture::send_early() {
  if (!transit_ || splits()) return;
  auto [likeliest, sure] = of_layer(repeats_layer() ? 0 : 1, kInRam);
  likeliest.resize(left_to_link(likeliest));
  std::ranges::sort(std::span(likeliest).first(lesser(sure, likeliest.size())), {},
                    [&](int expert) { return cache_.address_in_ram(expert); });
  std::deque<Use> uses;
  for (const int expert : likeliest) uses.push_back({expert, {}});
  while (early_.size() < 2 && !uses.empty()) {
    const Wave& wave = early_.emplace_back(next_wave(uses, kGate));
    for (const int expert : wave.experts) cache_.release(expert, wave.copied);
    divider_.sent_ahead(wave.experts.size() * ExpertShape(experts_, wave.experts[0]).slot_bytes());
  }
}

// Takes those that were sent early out of `in_ram`.
std::vector<int> Mixture::take_early(std::vector<int>& in_ram) const {
  std::vector<int> taken;
  for (const Wave& wave : early_) {
    for (const int expert : wave.experts) {
      if (std::erase(in_ram, expert)) taken.push_back(expert);
    }
  }
  return taken;
}

// Gives those their places, and drops the others.
void Mixture::deal_early(std::span<const int> taken) {
  for (Wave& wave : early_) {
    const std::vector<ExpertJob> sent = std::exchange(wave.jobs, {});
    for (size_t i = 0; i < sent.size(); ++i) {
      if (std::ranges::count(taken, wave.experts[i]) == 0) continue;
      wave.jobs.emplace_back(sent[i]).places = routes_.place(wave.experts[i] % experts_.experts);
      cache_.release(wave.experts[i], wave.copied);
    }
  }
}

bool Mixture::lands(int expert) {
  return landing_ && !cache_.has_slot_in_ram(expert) && ExpertShape(experts_, expert).lands_aligned() &&
         !cache_.would_keep(expert);
}

void Mixture::start_landing() {
  while (landing_ && !landing_->is_full() && landing_->under_way() < to_land_.size()) {
    const ExpertShape shape(experts_, to_land_[landing_->under_way()].expert);
    landing_->start_read(shape);
    counts_.drive_bytes += int64_t(shape.bytes());
  }
}

void Mixture::run_landed() {
  while (!to_land_.empty()) {
    Wave wave;
    do {
      wave.jobs.push_back(job(to_land_.front(), landing_->take(), false));
      to_land_.pop_front();
    } while (landing_->has_arrived());
    compute(wave, kGate);
    landing_->release(executor_.queue());
    start_landing();
  }
}

}  // namespace ntx
