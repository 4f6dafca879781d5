#include "graph/misses.h"

#include <algorithm>

#include "cpu/experts.h"
#include "graph/schedule.h"

namespace ntx {
namespace {

// In pinned memory, each flag on a cache line of its own. The terms come first in the device's too.
constexpr size_t kPosted = 128, kServed = 256, kLate = 384;
constexpr float kStep = 2;
constexpr size_t kArrived = 96, kDeal = 128, kDealt = 256;
constexpr double kLongestLayerSeconds = 20e-3;
static_assert(sizeof(MissTerms) <= kPosted && sizeof(MissTerms) <= kArrived &&
              sizeof(Deal) <= kDealt - kDeal);

size_t most_places(const Network& network) { return size_t(kMostPickedRows) * network.routed[0].active; }
size_t pulls_offset(const Network& network) { return kDealt + most_places(network) * sizeof(ListedExpert); }

// Of the logits that predict a layer's picks, and those of the layers after it.
size_t logits_offset(const Network& network, size_t layer) {
  return kLate + round_up(network.routed.size() * sizeof(uint32_t), 128) +
         layer *
             round_up((kMaxRouters - 1) * router_stride(1, network.routed[0].experts) * sizeof(float), 128);
}

template <class T>
T* at(const Memory& memory, size_t offset) {
  return reinterpret_cast<T*>(memory.data() + offset);
}

}  // namespace

size_t Misses::device_bytes(const Network& network) {
  return pulls_offset(network) + most_places(network) * sizeof(Pull);
}

size_t Misses::host_bytes(const Network& network) {
  return logits_offset(network, network.routed.size()) + HeadStart::host_bytes(network.routed.size());
}

Misses::Misses(Device& device, const Network& network, const ExpertLayout& layout,
               std::span<const HostLayer> layers, const Pick* picks, const ListedExpert* listed,
               const Memory& transit, Link& link, CpuHelper* helper, DriveMisses* drive, Trace& trace)
    : network_(network),
      layout_(layout),
      layers_(layers),
      picks_(picks),
      listed_(listed),
      transit_(transit),
      helper_(helper),
      drive_(drive),
      trace_(trace),
      link_pace_(float(device.link_pace())),
      host_(device, logits_offset(network, layers_.size())),
      device_(device.allocate(device_bytes(network))),
      in_ram_(size_t(layout.layer_count()) * layout.experts),
      // A pace holds for one thing at a time.
      head_start_(device, layout, layers_.size(), transit, at<uint32_t>(*device_, kArrived), link,
                  helper && !drive && link_pace_ == 0 && layout.active <= Promises::kMostPicks
                      ? layout.options.rates[0].link
                      : 0),
      shares_(kMostPickedRows),
      follower_(layout.experts, layout.active),
      predictor_(layout.experts, layout.active) {
  const SharedRates rates = helper ? layout.options.rates[0] : SharedRates{1, 0, 1};
  link_part_ = drive ? 0 : float(rates.link / (rates.link + rates.cpu));
  for (Shares& shares : shares_) shares.fill(MissCut::kWhole * link_part_);
}

MissTerms& Misses::terms() const { return *host_.as<MissTerms>(); }

const Pick* Misses::picks(int layer) const { return picks_ + layer * pick_stride(rows_, layout_.active); }

int Misses::part_rows(int layer, int part) const {
  const ExpertWork& work = layers_[layer].on_cpu;
  return part == kDown ? work.width : part == kGate || work.activation.is_gated() ? work.ffn_width : 0;
}

size_t Misses::row_bytes(int layer, int part) const {
  const ExpertWork& work = layers_[layer].on_cpu;
  if (part_rows(layer, part) == 0) return 0;
  return block_shape(work.types[part]).bytes_for(part == kDown ? work.ffn_width : work.width);
}

size_t Misses::linked_bytes(int layer, int share) const {
  size_t bytes = 0;
  for (int part = 0; part < kExpertParts; ++part)
    bytes += MissCut::rows(part, part_rows(layer, part), share) * row_bytes(layer, part);
  return bytes;
}

bool Misses::is_miss(int layer, int index) const {
  return job(layer, index).weights[kGate] && !head_start_.was_seen(layer, index);
}

void Misses::predict(Routes& routes, int layer, std::vector<int>& likeliest) const {
  const HostLayer& own = layers_[layer];
  likeliest.resize(layout_.active);
  routes.select(own.routing, own.selection_bias, at<float>(host_, logits_offset(network_, layer)), likeliest);
  std::erase_if(likeliest, [&](int index) { return !job(layer, index).weights[kGate]; });
}

void Misses::begin_pass(Executor& executor, RowRange layers, int rows) {
  pass_layers_ = layers, rows_ = rows;
  unfollowed_layer_ = sends_ahead() ? layers.first : end_layer();
  head_start_.begin_pass();
  terms().first_ticket += uint32_t(layers_.size());
  std::ranges::transform(shares_[rows - 1], terms().shares,
                         [](float share) { return int(std::lround(share)); });
  std::fill_n(at<uint32_t>(host_, kLate), layers_.size(), 0);
  // An old ticket must not pass for a new one.
  std::atomic_ref(*at<uint32_t>(host_, kPosted)) = terms().first_ticket - 1;
  executor.collect({}, {{Transfer{device_->data(), &terms(), sizeof(MissTerms)}}});
  if (helper_) served_all_ = helper_->submit([this](cpu::Multiplier& multiplier) { serve(multiplier); });
}

int Misses::predicted_layers(int layer) const {
  if (!helper_ || rows_ > 1 || (drive_ && layout_.options.predicted == 0)) return 0;
  return lesser(end_layer() - layer - 1, drive_ ? layout_.options.predicted_layers : 1);
}

Transfer Misses::prediction(int layer, const float* logits) const {
  return {at<float>(host_, logits_offset(network_, layer + 1)), logits,
          predicted_layers(layer) * router_stride(1, layout_.experts) * sizeof(float)};
}

MissWork Misses::work(int layer, const Pick* device_picks) const {
  MissWork work{};
  work.layer = layer, work.active = layout_.active;
  work.terms = device_->as<MissTerms>();
  work.experts = listed_ + layers_[layer].first_expert;
  work.deal = at<Deal>(*device_, kDeal);
  work.pulls = at<Pull>(*device_, pulls_offset(network_));
  work.dealt = at<ListedExpert>(*device_, kDealt);
  work.transit = transit_.data(), work.transit_bytes = layout_.options.transit_bytes;
  work.link_pace = link_pace_;
  for (int part = 0; part < kExpertParts; ++part) work.row_bytes[part] = uint32_t(row_bytes(layer, part));
  if (!helper_) return work;
  work.posted = at<uint32_t>(host_, kPosted), work.served = at<uint32_t>(host_, kServed);
  work.late = at<uint32_t>(host_, kLate) + layer;
  std::ranges::copy(layers_[layer].on_cpu.outputs, work.cpu_outputs);
  if (!sends_ahead()) return work;
  work.promises = head_start_.promises(layer), work.picks = device_picks;
  work.transit_bytes -= head_start_.taken_bytes();
  return work;
}

bool Misses::follow_device() {
  const uint32_t posted = std::atomic_ref(*at<uint32_t>(host_, kPosted)).load(std::memory_order_acquire);
  const int layer = int32_t(posted - ticket(0));
  if (layer < unfollowed_layer_) return false;
  unfollowed_layer_ = layer + 1;
  const int missed = int(std::count_if(picks(layer), picks(layer) + layout_.active,
                                       [&](const Pick& pick) { return is_miss(layer, pick.expert); }));
  head_start_.note_post(layer, missed * linked_bytes(layer, terms().shares[MissTerms::bucket(missed)]));
  if (predicted_layers(layer) == 0) return true;
  std::vector<int> likeliest;
  predict(follower_, layer + 1, likeliest);
  std::vector<HeadStart::Candidate> candidates;
  for (const int index : likeliest) {
    const auto& weights = job(layer + 1, index).weights;
    candidates.push_back(
        {index,
         {weights[kGate], weights[kDown] + part_rows(layer + 1, kDown) * row_bytes(layer + 1, kDown)}});
  }
  head_start_.send(layer + 1, ticket(layer + 1), candidates);
  return true;
}

// A device that has failed posts nothing more.
bool Misses::follow_pass() {
  double heard_at = host_stamp()();
  for (Spinner spinner; unfollowed_layer_ < end_layer(); spinner.pause()) {
    if (follow_device()) heard_at = host_stamp()();
    if (host_stamp()() > heard_at + kLongestLayerSeconds) return false;
  }
  return sends_ahead();
}

void Misses::find_misses(int layer) {
  const Pick* own = picks(layer);
  places_.clear();
  for (int place = 0; place < rows_ * layout_.active; ++place) {
    if (is_miss(layer, own[place].expert)) places_.push_back(place);
  }
  if (rows_ > 1) std::ranges::sort(places_, {}, [&](int place) { return own[place].expert; });
}

// The rows that the share leaves to the CPU, if any.
void Misses::add_product(int layer, const ExpertJob& job, int part, int place, int share) {
  const ExpertWork& work = layers_[layer].on_cpu;
  const int rows = part_rows(layer, part), first = MissCut::rows(part, rows, share);
  if (first == rows) return;
  products_.push_back({job.weights[part] + first * row_bytes(layer, part), work.types[part], rows - first,
                       job.biases[part] ? job.biases[part] + first : nullptr,
                       work.outputs[part] + size_t(place) * rows + first, rows, false, job.scales[part]});
}

void Misses::serve(cpu::Multiplier& multiplier) {
  const std::atomic_ref posted(*at<uint32_t>(host_, kPosted));
  if (drive_) drive_->begin_pass();
  for (int layer = pass_layers_.first; layer < end_layer(); ++layer) {
    // The device does not wait in a layer without misses, so it may be further on.
    const std::function<bool()> ready = [&, wanted = ticket(layer)] {
      return int32_t(posted.load(std::memory_order_acquire) - wanted) >= 0 || helper_->is_dropping();
    };
    if (layer > pass_layers_.first && predicted_layers(layer - 1) > 0 && !read_error_)
      drive_ ? drive_->warm(multiplier, layer, ready) : warm(multiplier, layer, ready);
    for (Spinner spinner; !ready();) spinner.pause();
    if (helper_->is_dropping()) return;
    drive_ ? serve_from_drive(multiplier, layer) : serve_from_ram(multiplier, layer);
  }
}

void Misses::tell_device(int layer) {
  std::atomic_ref(*at<uint32_t>(host_, kServed)).store(ticket(layer), std::memory_order_release);
}

void Misses::serve_from_ram(cpu::Multiplier& multiplier, int layer) {
  find_misses(layer);
  const int share = terms().shares[MissTerms::bucket(int(places_.size()))];
  if (places_.empty() || share == MissCut::kWhole) return;
  layout_.stream.stumble(nullptr);
  expand(multiplier, layer, share);
  if (share < MissCut::kThird) contract(multiplier, layer, share);
  tell_device(layer);
}

// After a failed read the device is let through the rest of the pass, whose results nobody will see.
void Misses::serve_from_drive(cpu::Multiplier& multiplier, int layer) {
  try {
    if (!read_error_) {
      drive_->serve(multiplier, layer, {picks(layer), size_t(rows_) * layout_.active},
                    predicted_layers(layer), at<float>(host_, logits_offset(network_, layer + 1)));
    }
  } catch (...) {
    read_error_ = std::current_exception();
  }
  tell_device(layer);
  if (!read_error_) drive_->observe(layer);
}

void Misses::check_reads() {
  if (read_error_) std::rethrow_exception(std::exchange(read_error_, nullptr));
}

void Misses::warm(cpu::Multiplier& multiplier, int layer, const std::function<bool()>& ready) {
  const HostLayer& own = layers_[layer];
  predict(predictor_, layer, places_);
  std::erase_if(places_, [&](int index) { return head_start_.is_promised(layer, index); });
  const int share = terms().shares[MissTerms::bucket(int(places_.size()))];
  for (const bool down : {false, true}) {
    products_.clear();
    for (const int index : places_) {
      for (int part = down ? kDown : kGate; part <= (down ? kDown : kUp); ++part)
        add_product(layer, job(layer, index), part, 0, share);
    }
    if (!products_.empty()) multiplier.warm(products_, down ? own.on_cpu.ffn_width : own.on_cpu.width, ready);
  }
}

void Misses::expand(cpu::Multiplier& multiplier, int layer, int share) {
  const ExpertWork& work = layers_[layer].on_cpu;
  products_.clear(), inputs_.clear();
  for (const int place : places_) {
    for (const int part : {kGate, kUp})
      add_product(layer, job(layer, picks(layer)[place].expert), part, place, share);
    inputs_.resize(products_.size(), {place / layout_.active, 1});
  }
  trace_.time("CPU share", "experts", trace_.on() ? weight_bytes(products_, work.width) : 0, nullptr, [&] {
    multiplier.set_input(cpu::expanding_input(work), rows_);
    multiplier.multiply(products_, inputs_.data());
  });
}

void Misses::contract(cpu::Multiplier& multiplier, int layer, int share) {
  const ExpertWork& work = layers_[layer].on_cpu;
  for (size_t first = 0; first < places_.size(); first += multiplier.max_rows()) {
    const int count = lesser(multiplier.max_rows(), int(places_.size() - first));
    products_.clear(), inputs_.clear();
    for (int i = 0; i < count; ++i) {
      const int place = places_[first + i];
      add_product(layer, job(layer, picks(layer)[place].expert), kDown, place, share);
      inputs_.resize(products_.size(), {i, 1});
    }
    trace_.time("CPU share", "experts", trace_.on() ? weight_bytes(products_, work.ffn_width) : 0, nullptr,
                [&] {
                  multiplier.set_input(cpu::contracting_input(work), count, &places_[first], work.activation);
                  multiplier.multiply(products_, inputs_.data());
                });
  }
}

Misses::Traffic Misses::end_pass() {
  for (Spinner spinner; helper_ && !served_all_.raised();) spinner.pause();
  check_reads();
  if (drive_) return {};
  Traffic traffic{0, int64_t(head_start_.end_pass())};
  for (int layer = pass_layers_.first; layer < end_layer(); ++layer) {
    find_misses(layer);
    if (places_.empty()) continue;
    const int bucket = MissTerms::bucket(int(places_.size())), share = terms().shares[bucket];
    const size_t experts = places_.size() - std::ranges::unique(places_, {}, [&](int place) {
                                              return picks(layer)[place].expert;
                                            }).size();
    const size_t linked = linked_bytes(layer, share);
    traffic.link_bytes += int64_t(experts * linked);
    traffic.cpu_bytes += int64_t(experts * (linked_bytes(layer, MissCut::kWhole) - linked));
    // Waiting for the slower side costs more, so the steps settle where it is late less often.
    const float step = kStep * (at<uint32_t>(host_, kLate)[layer] ? link_part_ : link_part_ - 1);
    float& next = shares_[rows_ - 1][bucket];
    next = std::clamp(next + step, 0.0f, float(MissCut::kWhole));
  }
  return traffic;
}

}  // namespace ntx
