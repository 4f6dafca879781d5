#include "graph/mixture.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "cpu/experts.h"

namespace ntx {
namespace {

constexpr size_t kReadsAhead = 16;  // each takes a slot from the cache
constexpr int kMostPredictedRows = 1;

size_t table_bytes(int places) { return places * (sizeof(Choice) + sizeof(int)); }

}  // namespace

// Offsets in floats into the pinned memory. What the CPU computes on mirrors the device's first places.
struct Mixture::HostLayout {
  static constexpr size_t flag = 0;
  size_t end = 64, logits, table, values, outputs[kExpertParts];

  explicit HostLayout(const Dimensions& dims) {
    const auto take = [&](size_t floats) { return std::exchange(end, end + round_up(floats, 64)); };
    const size_t cpu_places = size_t(CpuHelper::kMaxRows) * dims.active_experts;
    logits = take(size_t(kMaxRouters) * dims.max_rows * dims.experts);
    table = take(table_bytes(dims.max_rows * dims.active_experts) / sizeof(float));
    values = take(size_t(CpuHelper::kMaxRows) * dims.width);
    for (const ExpertPart part : {kGate, kUp, kDown})
      outputs[part] = take(cpu_places * (part == kDown ? dims.width : dims.ffn_width));
  }
};

size_t Mixture::host_bytes(const Dimensions& dims) {
  constexpr size_t kBookkeeping = 512;  // for each expert: its entry, its slots, and its part in loading
  const size_t routes = size_t(dims.layers + 2) * dims.max_rows * dims.active_experts * sizeof(int);
  return HostLayout(dims).end * sizeof(float) + routes + kBookkeeping * dims.layers * dims.experts;
}

Mixture::Mixture(Device& device, Source& source, const ModelLayout& layout, const Weights& weights,
                 float* activations, Executor& executor, Loader& loader, Trace& trace)
    : layout_(layout),
      dims_(layout.dims),
      weights_(weights),
      executor_(executor),
      trace_(trace),
      activations_(activations),
      offsets_(dims_),
      host_(device, HostLayout(dims_).end * sizeof(float)),
      drained_{device.create_fence(), device.create_fence()},
      usage_(dims_, layout.experts),
      link_(device, trace),
      cache_(device, source, layout, usage_, link_, loader, trace),
      routes_(dims_),
      divider_(layout.experts.rates) {
  const size_t transit_bytes = layout.experts.transit_bytes;
  if (transit_bytes == 0) return;
  for (int layer = 0; layer < dims_.layers; ++layer) {
    require(transit_bytes % (2 * kBlock) == 0 &&
                places_in_half(ExpertShape(layout, layer * dims_.experts).slot_bytes()) > 0,
            "the transit area holds two experts");
  }
  transit_ = device.allocate(transit_bytes + kOverread);
}

Mixture::~Mixture() {
  try {
    settle();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ntx: %s\n", error.what());
  }
}

void Mixture::start(CpuHelper* helper) {
  cache_.finish_loading();
  if (transit_ && !layout_.experts.rates.empty()) helper_ = helper;
  all_routes_.reserve(size_t(dims_.layers) * dims_.max_rows * dims_.active_experts);
}

ExpertCounts Mixture::counts() const {
  ExpertCounts counts = counts_;
  counts.drive_bytes = int64_t(cache_.bytes_read());
  return counts;
}

void Mixture::await_router(bool predicts, bool shares) {
  const HostLayout at(dims_);
  const size_t count = size_t(rows_) * dims_.experts;
  float* logits = activations_ + offsets_.router_logits;
  std::vector<Router> routers;
  for (int ahead = 0; ahead <= int(predicts); ++ahead) {
    const LayerLayout& layer = layout_.layers[layer_ + ahead];
    routers.push_back({weights_.vector(layer.ffn_norm), weights_.vector(layer.router),
                       weights_.vector(layer.router_bias), logits + ahead * count});
  }
  const Transfer transfers[] = {
      {host_.as<float>() + at.logits, logits, routers.size() * count * sizeof(float)},
      {host_.as<float>() + at.values, activations_, shares ? sizeof(float) * rows_ * dims_.width : 0}};
  const Flag flag{host_.as<uint32_t>() + at.flag, ++ticket_};
  trace_.time("compute", "router", 0, &executor_.queue(), [&] {
    executor_.route(activations_, routers);
    executor_.post(transfers, flag);
  });
  for (Spinner spinner; !flag.raised(); spinner.pause()) {
    if (spinner.turns() > Spinner::kTurnsBeforeSleep)
      executor_.queue().synchronize();  // which tells of a failure
  }
  routes_.choose(host_.as<float>() + at.logits, rows_);
}

ExpertWork Mixture::work(bool on_cpu) const {
  const LayerLayout& layer = layout_.layers[layer_];
  const HostLayout at(dims_);
  float* host = host_.as<float>();
  const auto rows = [&](float* table) {
    return reinterpret_cast<const int*>(reinterpret_cast<Choice*>(table) + rows_ * dims_.active_experts);
  };
  ExpertWork work{
      {layout_.matrices[layer.gate].type, layout_.matrices[layer.up].type, layout_.matrices[layer.down].type},
      activations_,
      weights_.vector(layer.ffn_norm),
      rows(activations_ + offsets_.routes),
      rows(host + at.table),
      {activations_ + offsets_.gate, activations_ + offsets_.up, activations_ + offsets_.expert_outputs}};
  if (!on_cpu) return work;
  work.values = host + at.values;
  work.norm = layout_.vectors[layer.ffn_norm].data();
  for (int part = 0; part < kExpertParts; ++part) work.outputs[part] = host + at.outputs[part];
  return work;
}

ExpertJob Mixture::job(const Use& use, const uint8_t* slot, bool on_cpu) const {
  const LayerLayout& layer = layout_.layers[layer_];
  const ExpertShape shape(layout_, use.expert);
  const int biases[] = {layer.gate_bias, layer.up_bias, layer.down_bias};
  ExpertJob job{{}, {}, use.places};
  for (int part = 0; part < kExpertParts; ++part) {
    job.weights[part] = slot + shape.offset(part);
    if (biases[part] == kAbsent) continue;
    const std::vector<float>& all = layout_.vectors[biases[part]];
    job.biases[part] = (on_cpu ? all.data() : weights_.vector(biases[part])) +
                       use.expert % dims_.experts * (all.size() / dims_.experts);
  }
  return job;
}

Flag Mixture::start_cpu() {
  if (on_cpu_.empty()) return {};
  const ExpertShape shape(layout_, on_cpu_[0].expert);
  const size_t whole = on_cpu_.size() - split_.size();
  const size_t bytes = on_cpu_.size() * shape.bytes() - split_.size() * shape.range(kDown).bytes;
  counts_.cpu_bytes += int64_t(bytes);
  std::vector<ExpertJob> jobs;
  for (const Use& use : on_cpu_) jobs.push_back(job(use, cache_.in_ram(use.expert, true), true));
  return helper_->submit(
      [this, work = work(true), jobs = std::move(jobs), whole, bytes](cpu::Multiplier& multiplier) {
        trace_.time("CPU share", "experts", bytes, nullptr, [&] {
          cpu::expand(multiplier, dims_, work, jobs);
          cpu::contract(multiplier, dims_, work, std::span(jobs).first(whole));
        });
      });
}

void Mixture::start_reads() {
  size_t under_way = 0;
  for (size_t i = 0; i < started_; ++i) under_way += cache_.tier(waiting_[i].expert) == kOnDrive;
  for (; started_ < waiting_.size(); ++started_) {
    const int expert = waiting_[started_].expert;
    if (cache_.tier(expert) == kOnDrive && (++under_way > kReadsAhead || !cache_.start_read(expert, true)))
      return;
  }
  if (std::exchange(predicts_, false)) read_predicted();
}

void Mixture::read_predicted() {
  const float* logits = host_.as<float>() + HostLayout(dims_).logits + size_t(rows_) * dims_.experts;
  std::vector<int> likeliest(layout_.experts.predicted);
  for (int row = 0; row < rows_; ++row) {
    choose_best({logits + size_t(row) * dims_.experts, size_t(dims_.experts)}, likeliest);
    for (const int index : likeliest) {
      const int expert = (layer_ + 1) * dims_.experts + index;
      if (cache_.tier(expert) == kOnDrive) cache_.start_read(expert, false);
    }
  }
}

// Takes the first of `uses`, and as many more as have arrived and fit. Their parts from `first_part` on are
// copied, unless the device computes on RAM.
Mixture::Wave Mixture::next_wave(std::deque<Use>& uses, ExpertPart first_part) {
  const ExpertShape shape(layout_, uses.front().expert);
  const size_t skipped = shape.start(first_part), bytes = shape.slot_bytes() - skipped;
  Wave wave;
  uint8_t* to = nullptr;
  if (transit_) {
    wave.half = waves_ % 2;
    if (waves_++ >= 2) link_.queue().wait(*drained_[wave.half]);
    layout_.stream.stumble(&link_.queue());
    to = transit_->data() + wave.half * (layout_.experts.transit_bytes / 2);
  }
  do {
    const uint8_t* slot = cache_.in_ram(uses.front().expert, !transit_);
    if (transit_) {
      link_.copy("expert", to, slot + skipped, bytes);
      counts_.link_bytes += int64_t(bytes);
    }
    ExpertJob& added = wave.jobs.emplace_back(job(uses.front(), slot, false));
    for (int part = first_part; transit_ && part < kExpertParts; ++part)
      added.weights[part] = to + (added.weights[part] - slot - skipped);
    if (transit_) to += bytes;
    wave.experts.push_back(uses.front().expert);
    uses.pop_front();
  } while (!uses.empty() && cache_.has_arrived(uses.front().expert) &&
           (!transit_ || int(wave.jobs.size()) < places_in_half(bytes)));
  if (transit_) wave.copied = link_.mark();
  return wave;
}

void Mixture::compute(const Wave& wave, ExpertPart first_part) {
  if (wave.jobs.empty()) return;
  Queue& queue = executor_.queue();
  link_.order(queue, wave.copied);
  layout_.stream.stumble(&queue);
  const ExpertWork own = work(false);
  trace_.time("compute", "experts", wave.jobs.size() * ExpertShape(layout_, layer_ * dims_.experts).bytes(),
              &queue, [&] {
                if (first_part == kGate) executor_.expand(own, wave.jobs);
                executor_.contract(own, wave.jobs);
              });
  if (wave.half >= 0) queue.signal(*drained_[wave.half]);
}

// Copies are queued before the kernels that they do not depend on, since they take longer.
Mixture::Wave Mixture::run_waves(const Wave& hits, Flag cpu_done) {
  std::deque<Wave> sent;
  Wave downs;
  const auto send_more = [&](bool may_wait) {
    start_reads();
    while (sent.size() < (transit_ ? 2 : 1) && started_ > 0 &&
           ((may_wait && sent.empty()) || cache_.has_arrived(waiting_[0].expert))) {
      sent.push_back(next_wave(waiting_, kGate));
      started_ -= lesser(started_, sent.back().jobs.size());
    }
    if (sent.size() < 2 && waiting_.empty() && !split_.empty()) downs = next_wave(split_, kDown);
  };
  send_more(false);
  const size_t bytes = table_bytes(rows_ * dims_.active_experts);
  executor_.collect(
      {}, {{Transfer{activations_ + offsets_.routes, host_.as<float>() + HostLayout(dims_).table, bytes}}});
  compute(hits, kGate);
  while (!sent.empty() || !waiting_.empty()) {
    send_more(true);
    if (sent.empty()) {
      // The CPU's experts are in the only slots that a read could use.
      require(cpu_done.word != nullptr, "a read finds a slot");
      for (Spinner spinner; !cpu_done.raised();) spinner.pause();
      for (const Use& use : on_cpu_) cache_.release(use.expert, 0);
      cpu_done = {};
      continue;
    }
    compute(sent.front(), kGate);
    for (const int expert : sent.front().experts) cache_.release(expert, sent.front().copied);
    sent.pop_front();
  }
  send_more(false);
  return downs;
}

void Mixture::finish_cpu(Flag cpu_done, const Wave& downs) {
  if (on_cpu_.empty()) return;
  const size_t end = on_cpu_.back().places.first + on_cpu_.back().places.count;
  const size_t whole = downs.jobs.empty() ? end : downs.jobs[0].places.first;
  const ExpertWork from = work(true), to = work(false);
  std::vector<Transfer> transfers;
  if (whole > 0)
    transfers.push_back({to.outputs[kDown], from.outputs[kDown], whole * dims_.width * sizeof(float)});
  for (const ExpertPart part : {kGate, kUp}) {
    const size_t first = whole * dims_.ffn_width;
    if (end > whole)
      transfers.push_back({to.outputs[part] + first, from.outputs[part] + first,
                           (end - whole) * dims_.ffn_width * sizeof(float)});
  }
  executor_.collect(cpu_done, transfers);
  compute(downs, kDown);
}

void Mixture::promote(std::vector<int> experts) {
  const size_t slot_bytes = ExpertShape(layout_, experts[0]).slot_bytes();
  std::erase_if(experts, [&](int expert) { return cache_.tier(expert) != kInRam; });
  std::ranges::sort(experts, std::greater(), [&](int expert) { return usage_.chance(expert); });
  for (size_t i = 0; i < experts.size() && divider_.can_promote(slot_bytes); ++i) {
    const size_t bytes = cache_.promote(experts[i]);
    if (bytes == 0) return;
    divider_.promoted(bytes);
    counts_.link_bytes += int64_t(bytes);
  }
}

// Decides who computes each expert, and gives it its places. Returns those that the device holds.
Mixture::Wave Mixture::deal_out(std::span<const int> experts, bool shares) {
  const auto count = [&](int expert) { return routes_.counts()[expert % dims_.experts]; };
  const auto place = [&](int expert) { return Use{expert, routes_.place(expert % dims_.experts)}; };
  std::vector<int> found[kExpertTiers];
  for (const int expert : experts) found[cache_.tier(expert)].push_back(expert);
  for (int tier = 0; tier < kExpertTiers; ++tier) counts_.uses[tier] += int64_t(found[tier].size());

  std::vector<int>& in_ram = found[kInRam];
  std::ranges::stable_sort(in_ram, std::greater(), count);
  std::vector<int> counts;
  for (const int expert : in_ram) counts.push_back(count(expert));
  const ExpertShape shape(layout_, experts[0]);
  // Behind a read, the halves of a split expert would only wait.
  const int most_split = !shares                   ? -1
                         : found[kOnDrive].empty() ? places_in_half(shape.slot_bytes() - shape.start(kDown))
                                                   : 0;
  const Division division = divider_.divide(shape, counts, most_split);

  on_cpu_.clear(), split_.clear(), waiting_.clear();
  for (int i = int(in_ram.size()) - 1; i >= division.copied; --i) {
    on_cpu_.push_back(place(in_ram[i]));
    if (i < division.copied + division.split) split_.push_back(on_cpu_.back());
  }
  for (int i = 0; i < division.copied; ++i) waiting_.push_back(place(in_ram[i]));
  const auto unasked = std::ranges::stable_partition(
      found[kOnDrive], [&](int expert) { return cache_.has_slot_in_ram(expert); });
  counts_.predicted_uses += int64_t(found[kOnDrive].size() - unasked.size());
  for (const int expert : found[kOnDrive]) waiting_.push_back(place(expert));
  Wave hits;
  for (const int expert : found[kOnDevice])
    hits.jobs.push_back(job(place(expert), cache_.on_device(expert, executor_.queue()), false));
  return hits;
}

void Mixture::run(int layer, int rows) {
  layer_ = layer, rows_ = rows, waves_ = 0, started_ = 0;
  predicts_ = layout_.experts.predicted > 0 && reads_drive() && rows <= kMostPredictedRows &&
              layer + 1 < dims_.layers;
  const bool shares = helper_ && rows <= CpuHelper::kMaxRows;
  await_router(predicts_, shares);
  std::vector<int> experts;
  for (int index = 0; index < dims_.experts; ++index) {
    if (routes_.counts()[index] > 0) experts.push_back(layer * dims_.experts + index);
  }
  cache_.hold(experts);
  const Wave hits = deal_out(experts, shares);
  Choice* choices = reinterpret_cast<Choice*>(host_.as<float>() + HostLayout(dims_).table);
  routes_.write(choices, reinterpret_cast<int*>(choices + rows * dims_.active_experts));

  const Flag cpu_done = start_cpu();
  usage_.observe(layer, routes_.counts(), rows);
  finish_cpu(cpu_done, run_waves(hits, cpu_done));
  executor_.combine(reinterpret_cast<Choice*>(activations_ + offsets_.routes),
                    activations_ + offsets_.expert_outputs, activations_);
  if (transit_) promote(std::move(experts));

  if (layer == 0) all_routes_.clear(), counts_.rows += rows;
  all_routes_.insert(all_routes_.end(), routes_.chosen().begin(), routes_.chosen().end());
}

}  // namespace ntx
