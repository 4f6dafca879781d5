// Short passes in which the device finds its experts by itself. The calling thread has no part in any layer,
// and learns the routes afterwards.
#include <algorithm>

#include "graph/mixture.h"

namespace ntx {
namespace {

constexpr size_t kMostSingleUploads = 64;
// Experts trade places while the host prepares the next pass, and for a small part of a pass's time beyond.
constexpr double kGapSeconds = 150e-6, kTradingShare = 0.05;
constexpr ListedExpert kLeftToCpu{{}, {}, {}, {}, true};

}  // namespace

void Mixture::prepare_picking(Device& device) {
  most_picked_rows_ = lesser(kMostPickedRows, kMostPickedPlaces / experts_.active);
  for (layer_ = 0; layer_ < routed_count(); ++layer_)
    most_picked_rows_ = lesser(most_picked_rows_, routing_->most_picked_rows(work(false)));
  listed_.assign(size_t(experts_.layer_count()) * experts_.experts, kLeftToCpu);
  executor_.queue().copy(listed(), listed_.data(), listed_.size() * sizeof(ListedExpert));
  // What the drive writes to the device is not for the CPU to compute.
  if (!transit_ || (reads_drive() && (!helper_ || landing_))) return;
  most_served_rows_ = reads_drive() ? DriveMisses::most_rows(experts_) : kMostPickedRows;
  if (reads_drive()) {
    const auto job_of = [this](int expert, const uint8_t* slot) { return job({expert, {}}, slot, true); };
    drive_misses_.emplace(experts_, host_layers_, cache_, usage_, counts_, job_of, trace_);
  }
  misses_.emplace(device, layout_.network, experts_, host_layers_, picks(host_), listed(), *transit_, link_,
                  helper_, drive_misses_ ? &*drive_misses_ : nullptr, trace_);
}

bool Mixture::begin_pass(Pass& pass, bool has_helper) {
  early_.clear();
  is_reviewed_ = false;
  first_row_ = 0, rows_ = pass_rows_ = pass.size();
  pass_layers_ = pass.drafts ? RowRange{own_layers_, routed_count() - own_layers_} : RowRange{0, own_layers_};
  const bool can_serve = rows_ <= most_served_rows_ && (has_helper || !helper_) && pass_layers_.count > 0;
  picked_ = rows_ <= most_picked_rows_ && (cache_.all_on_device() || can_serve);
  pass.serves_misses = serves_misses_ = picked_ && !cache_.all_on_device();
  if (picked_) list_moved_experts();
  // The helper's thread may not call the driver, as it would to wait for a copy.
  if (serves_misses_ && drive_misses_) link_.wait_on_host(link_.latest());
  if (serves_misses_) misses_->begin_pass(executor_, pass_layers_, rows_), began_at_ = host_stamp()();
  return picked_;
}

ListedExpert Mixture::listing(int expert) {
  const bool in_ram = cache_.tier(expert) != kOnDevice;
  if (in_ram && reads_drive()) return kLeftToCpu;
  const uint8_t* slot = in_ram ? cache_.in_ram(expert, false) : cache_.on_device(expert, executor_.queue());
  const ExpertJob own = job({expert, {}}, slot, false);
  ListedExpert entry{};
  entry.in_ram = in_ram;
  for (int part = 0; part < kExpertParts; ++part) {
    entry.weights[part] = own.weights[part], entry.biases[part] = own.biases[part];
    entry.scales[part] = own.scales[part];
    entry.rows[part] = experts_.layers[expert / experts_.experts][part].rows / experts_.experts;
  }
  if (misses_) misses_->list(expert, in_ram ? job({expert, {}}, slot, true) : ExpertJob{});
  return entry;
}

void Mixture::list_moved_experts() {
  std::vector<int> moved = cache_.take_moved();
  std::erase_if(moved, [&](int expert) {
    return reads_drive() && listed_[expert].in_ram && cache_.tier(expert) != kOnDevice;
  });
  if (moved.empty()) return;
  Queue& queue = executor_.queue();
  link_.order(queue, link_.latest());
  for (const int expert : moved) {
    const ListedExpert& entry = listed_[expert] = listing(expert);
    if (moved.size() <= kMostSingleUploads) queue.copy(listed() + expert, &entry, sizeof entry);
  }
  if (moved.size() > kMostSingleUploads)
    queue.copy(listed(), listed_.data(), listed_.size() * sizeof(ListedExpert));
}

void Mixture::run_picked() {
  trace_.time("compute", "experts", 0, &executor_.queue(), [&] {
    if (serves_misses_) return routing_->run_dealt(work(false), miss_work());
    routing_->run_picked(
        work(false), {listed() + first_expert(), picks(*device_memory_), experts_.active, experts_.experts});
  });
  if (serves_misses_) misses_->follow_device();
}

// The last layer and the head hide the review, which would lengthen the gap between passes.
void Mixture::follow_pass() {
  if (serves_misses_ && misses_->follow_pass()) review_picks();
}

void Mixture::fetch_routes() {
  if (!picked_ || (serves_misses_ && helper_)) return;
  const size_t bytes = sizeof(Pick) * routed_count() * pick_stride(rows_, experts_.active);
  executor_.collect(
      {}, {{Transfer{host_.as<float>() + at_.picks, device_memory_->as<float>() + at_.picks, bytes}}});
}

void Mixture::end_pass() {
  if (!picked_) return;
  if (serves_misses_) {
    const Misses::Traffic traffic = misses_->end_pass();
    counts_.cpu_bytes += traffic.cpu_bytes, counts_.link_bytes += traffic.link_bytes;
  }
  if (!is_reviewed_) review_picks();
  if (serves_misses_) trade_experts();
}

void Mixture::check_reads() {
  if (misses_) misses_->check_reads();
  if (drive_misses_) drive_misses_->check_waits();
}

void Mixture::review_picks() {
  const bool is_counted = serves_misses_ && drive_misses_;
  is_reviewed_ = true;
  std::vector<int> missed;
  for (layer_ = pass_layers_.first; layer_ < pass_layers_.first + pass_layers_.count; ++layer_) {
    routes_.take(picks(host_), rows_);
    if (!is_counted) usage_.observe(sets_[layer_], routes_.counts(), rows_);
    routes_.list_chosen(first_expert(), chosen_);
    for (const int expert : chosen_) {
      const bool in_ram = listed_[expert].in_ram;
      if (!is_counted) ++counts_.uses[in_ram ? kInRam : kOnDevice];
      if (in_ram) missed.push_back(expert);
    }
    note_routes();
  }
  if (!serves_misses_) return;
  double seconds = host_stamp()() - began_at_;
  // A trade spares the drive nothing, unless it fills an empty slot.
  if (drive_misses_) seconds -= drive_misses_->take_waited_seconds() * !cache_.has_room_on_device();
  const double allowed = kGapSeconds + kTradingShare * seconds;
  trading_seconds_ = lesser(0.0, trading_seconds_) + allowed;
  const int first = sets_[pass_layers_.first] * experts_.experts;
  const double each = divider_.link_seconds(ExpertShape(experts_, first).slot_bytes());
  cache_.choose_trades(std::move(missed), size_t(std::ceil(greater(0.0, trading_seconds_) / each)));
}

void Mixture::trade_experts() {
  while (const size_t bytes = cache_.trade(executor_)) {
    counts_.link_bytes += int64_t(bytes);
    const std::chrono::duration<double> seconds(divider_.link_seconds(bytes / 2));  // both ways at once
    trading_seconds_ -= seconds.count();
    if (link_pace_ > 0)
      executor_.queue().delay(std::chrono::duration_cast<std::chrono::microseconds>(seconds));
  }
  list_moved_experts();  // now, while the device is busy anyway
}

}  // namespace ntx
