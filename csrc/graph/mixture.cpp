#include "graph/mixture.h"

#include <algorithm>
#include <cstdio>
#include <tuple>
#include <utility>

namespace ntx {
namespace {

constexpr size_t kReadsAhead = 16;  // each takes a slot from the cache

size_t table_bytes(int places) { return places * (sizeof(Choice) + sizeof(int)); }

}  // namespace

Mixture::Offsets::Offsets(const Network& network, const Limits& limits) {
  const auto take = [&](size_t floats) { return std::exchange(end, end + round_up(floats, 64)); };
  const RoutedLayer& first = network.routed[0];
  // Only a pass of one row predicts more than the next layer.
  logits = take(greater(2 * router_stride(limits.rows_at_once(), first.experts),
                        kMaxRouters * router_stride(1, first.experts)));
  const size_t picked_rows = greater(size_t(limits.rows_at_once()), network.routed.size() * kMostPickedRows);
  picks = take(picked_rows * first.active * sizeof(Pick) / sizeof(float));
  table = take(table_bytes(limits.rows_at_once() * first.active) / sizeof(float));
  const size_t shared_rows =
      limits.helper_threads > 0 ? lesser(limits.rows_at_once(), limits.shared_rows) : 0;
  values = take(shared_rows * network.width(first.input));
  for (const ExpertPart part : {kGate, kUp, kDown}) {
    int width = 0;
    for (const RoutedLayer& layer : network.routed)
      width = greater(width, network.width(layer.buffers[part]));
    outputs[part] = take(lesser<size_t>(shared_rows, cpu_room(limits)) * width);
  }
}

size_t Mixture::device_bytes(const Network& network, const Limits& limits) {
  if (network.routed.empty()) return 0;
  const size_t listed = network.routed.size() * network.routed[0].experts * sizeof(ListedExpert);
  return Offsets(network, limits).values * sizeof(float) + listed + Misses::device_bytes(network);
}

size_t Mixture::host_bytes(const Network& network, const Limits& limits) {
  if (network.routed.empty()) return 0;
  constexpr size_t kBookkeeping = 640;  // for each expert: its entry, its slots, and its part in loading
  const size_t layers = network.routed.size();
  const size_t routes = (layers + 2) * limits.max_rows * network.routed[0].active * sizeof(int);
  return Offsets(network, limits).end * sizeof(float) + routes + Misses::host_bytes(network) +
         kBookkeeping * layers * network.routed[0].experts;
}

Mixture::Mixture(Device& device, Source& source, const ModelLayout& layout, const Weights& weights,
                 const Activations& activations, const LoansByBorrower& loans, Executor& executor,
                 Loader& loader, Trace& trace)
    : layout_(layout),
      experts_(layout.expert_layout()),
      sets_(layout.network.expert_sets()),
      weights_(weights),
      executor_(executor),
      routing_(executor.routing()),
      trace_(trace),
      activations_(activations),
      at_(layout.network, layout.limits),
      host_(device, at_.end * sizeof(float)),
      device_memory_(device.allocate(device_bytes(layout.network, layout.limits) -
                                     Misses::device_bytes(layout.network))),
      drained_{device.create_fence(), device.create_fence()},
      usage_(experts_),
      link_(device, trace),
      cache_(device, source, experts_, usage_, link_, loans, loader, trace),
      routes_(experts_.experts, experts_.active),
      guesser_(experts_, cache_),
      divider_(layout.experts.rates),
      link_pace_(device.link_pace()) {
  for (const Operation& operation : std::span(layout.network.operations).first(layout.network.draft_start))
    own_layers_ += std::holds_alternative<Route>(operation);
  const size_t transit_bytes = layout.experts.transit_bytes;
  if (transit_bytes == 0) return;
  for (int layer = 0; layer < experts_.layer_count(); ++layer) {
    require(transit_bytes % (2 * kBlock) == 0 &&
                places_in_half(ExpertShape(experts_, layer * experts_.experts).slot_bytes()) > 0,
            "the transit area holds two experts");
  }
  transit_ = device.allocate(transit_bytes + kOverread);
  if (layout.experts.landing_bytes > 0 && source.writes_device_memory())
    landing_.emplace(device, source, experts_, trace);
}

Mixture::~Mixture() {
  try {
    settle();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ntx: %s\n", error.what());
  }
}

void Mixture::settle() {
  link_.queue().synchronize();
  if (input_queue_) input_queue_->synchronize();
  if (landing_) landing_->settle();
}

void Mixture::start(Device& device, CpuHelper* helper) {
  cache_.finish_loading();
  if (transit_ && !layout_.experts.rates.empty()) helper_ = helper;
  if (helper_) input_queue_ = device.create_queue();
  for (layer_ = 0; layer_ < routed_count(); ++layer_) {
    host_layers_.push_back(
        {work(true), first_expert(), routed().routing, layout_.host_vector(routed().selection_bias)});
  }
  if (routing_) prepare_picking(device);
  all_routes_.reserve(size_t(routed_count()) * layout_.limits.max_rows * experts_.active);
}

ExpertCounts Mixture::counts() const {
  ExpertCounts counts = counts_;
  counts.drive_bytes += int64_t(cache_.bytes_read());
  return counts;
}

RowWork Mixture::scoring(const RoutedLayer& layer, float* logits) const {
  RowWork work{Formula::kRootSoftplus, 1, 0, {{logits, experts_.experts, 0, experts_.experts}}};
  work.takes_token = layer.token_experts != kAbsent;
  if (work.takes_token)
    work.operands[2] = {const_cast<float*>(weights_.vector(layer.token_experts)), 0, 0, layer.active};
  return work;
}

void Mixture::route(int layer) {
  layer_ = layer, started_ = 0;
  if (early_.empty()) waves_ = 0;
  predictions_ = layers_to_predict();
  const size_t count = router_stride(rows_, experts_.experts);
  float *logits = device_memory_->as<float>() + at_.logits, *values = activations_.buffer(routed().input);
  std::vector<Router> routers;
  for (int ahead = 0; ahead <= predictions_; ++ahead) {
    const RoutedLayer& own = routed(ahead);
    routers.push_back({weights_.vector(own.router_norm.vector), weights_.vector(own.router),
                       weights_.vector(own.router_bias), logits + ahead * count, own.router_norm.epsilon});
  }
  const Transfer transfers[] = {
      {picks(host_), picks(*device_memory_), routing_ ? sizeof(Pick) * rows_ * experts_.active : 0},
      serves_misses_ ? misses_->prediction(layer, logits + count)
                     : Transfer{host_.as<float>() + at_.logits, logits,
                                routing_ && predictions_ == 0 ? 0 : routers.size() * count * sizeof(float)},
      {host_.as<float>() + at_.values, values, shares() && posts_input() ? input_bytes() : 0}};
  trace_.time("compute", "router", 0, &executor_.queue(), [&] {
    const int seen = routed().router_input;
    executor_.route(activations_.buffer(seen), layout_.network.width(seen), experts_.experts, routers);
    for (int ahead = 0; ahead <= predictions_; ++ahead) {
      if (routed(ahead).routing.softplus)
        executor_.compute_rows({{scoring(routed(ahead), routers[ahead].logits)}});
    }
    const Picking picking{routed().routing, logits,          weights_.vector(routed().selection_bias),
                          experts_.experts, experts_.active, picks(*device_memory_)};
    if (serves_misses_) return routing_->deal(picking, miss_work(), transfers);
    if (routing_) routing_->pick(picking);
    if (!picked_) executor_.post(transfers, {host_.as<uint32_t>() + at_.flag, ++ticket_});
  });
}

ExpertWork Mixture::work(bool on_cpu) const {
  const RoutedLayer& layer = routed();
  float* host = host_.as<float>();
  const auto rows = [&](float* memory) {
    return reinterpret_cast<const int*>(reinterpret_cast<Choice*>(memory + at_.table) + rows_ * layer.active);
  };
  ExpertWork work{{},
                  layout_.network.width(layer.input),
                  layer.ffn_width,
                  layer.clamped,
                  on_cpu ? host + at_.values : activations_.buffer(layer.input),
                  on_cpu ? layout_.host_vector(layer.norm.vector) : weights_.vector(layer.norm.vector),
                  layer.norm.epsilon,
                  rows(device_memory_->as<float>()),
                  rows(host),
                  {},
                  layer.activation};
  for (int part = 0; part < kExpertParts; ++part) {
    work.types[part] = experts_.layers[sets_[layer_]][part].type;
    work.outputs[part] = on_cpu ? host + at_.outputs[part] : activations_.buffer(layer.buffers[part]);
  }
  return work;
}

ExpertJob Mixture::job(const Use& use, const uint8_t* slot, bool on_cpu) const {
  const ExpertShape shape(experts_, use.expert);
  const int layer = use.expert / experts_.experts;
  const RoutedLayer& own = layout_.network.routed[std::ranges::find(sets_, layer) - sets_.begin()];
  ExpertJob job{{}, {}, use.places};
  for (int part = 0; part < kExpertParts; ++part) {
    job.weights[part] = slot + shape.offset(part);
    job.scales[part] = experts_.layers[layer][part].scale(use.expert % experts_.experts);
    const int bias = own.biases[part];
    if (bias == kAbsent) continue;
    job.biases[part] = (on_cpu ? layout_.host_vector(bias) : weights_.vector(bias)) +
                       use.expert % experts_.experts * (layout_.vectors[bias].size() / experts_.experts);
  }
  return job;
}

void Mixture::start_reads() {
  size_t under_way = 0;
  for (size_t i = 0; i < started_; ++i) under_way += cache_.tier(waiting_[i].expert) == kOnDrive;
  for (; started_ < waiting_.size(); ++started_) {
    const int expert = waiting_[started_].expert;
    if (cache_.tier(expert) == kOnDrive &&
        (++under_way > kReadsAhead || !cache_.start_read(expert, Urgency::kNeeded)))
      return;
  }
  if (predictions_ > 0) {
    guesser_.read(std::span(host_layers_).subspan(layer_ + 1, std::exchange(predictions_, 0)),
                  host_.as<float>() + at_.logits + router_stride(1, experts_.experts));
  }
  if (under_way > 0) read_next_layer();
}

// Takes the first of `uses`, and as many more as have arrived and fit. Their parts from `first_part` on are
// copied, unless the device computes on RAM.
Mixture::Wave Mixture::next_wave(std::deque<Use>& uses, ExpertPart first_part) {
  const ExpertShape shape(experts_, uses.front().expert);
  const size_t skipped = shape.start(first_part), bytes = shape.slot_bytes() - skipped;
  Wave wave;
  uint8_t* to = nullptr;
  if (transit_) {
    wave.half = waves_ % 2;
    if (waves_++ >= 2) link_.queue().wait(*drained_[wave.half]);
    layout_.stream.stumble(&link_.queue());
    to = transit_->data() + wave.half * (layout_.experts.transit_bytes / 2);
  }
  // Each copy costs the link a few microseconds, which is a tenth of the time for a small expert.
  std::span<const uint8_t> unsent;
  const auto send = [&] {
    if (!unsent.empty()) link_.copy("expert", to - unsent.size(), unsent.data(), unsent.size());
    counts_.link_bytes += int64_t(std::exchange(unsent, {}).size());
  };
  do {
    const uint8_t* slot = cache_.in_ram(uses.front().expert, !transit_);
    if (transit_) {
      if (std::to_address(unsent.end()) != slot + skipped || !cache_.adjoins_previous(uses.front().expert))
        send();
      unsent = {slot + skipped - unsent.size(), unsent.size() + bytes};
    }
    ExpertJob& added = wave.jobs.emplace_back(job(uses.front(), slot, false));
    for (int part = first_part; transit_ && part < kExpertParts; ++part)
      added.weights[part] = to + (added.weights[part] - slot - skipped);
    if (transit_) to += bytes;
    wave.experts.push_back(uses.front().expert);
    uses.pop_front();
  } while (!uses.empty() && cache_.has_arrived(uses.front().expert) &&
           (!transit_ || int(wave.jobs.size()) < places_in_half(bytes)));
  send();
  if (transit_) wave.copied = link_.mark();
  return wave;
}

void Mixture::compute(const Wave& wave, ExpertPart first_part) {
  if (wave.jobs.empty()) return;
  Queue& queue = executor_.queue();
  link_.order(queue, wave.copied);
  layout_.stream.stumble(&queue);
  const ExpertWork own = work(false);
  trace_.time("compute", "experts", wave.jobs.size() * ExpertShape(experts_, first_expert()).bytes(), &queue,
              [&] {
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
  start_landing();
  // The transit area is not free before those that came early have been computed.
  if (early_.empty()) send_more(false);
  const size_t bytes = table_bytes(rows_ * experts_.active);
  executor_.collect(
      {}, {{Transfer{device_memory_->as<float>() + at_.table, host_.as<float>() + at_.table, bytes}}});
  for (const Wave& wave : std::exchange(early_, {})) compute(wave, kGate);
  send_more(false);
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
  run_landed();
  return downs;
}

void Mixture::promote() {
  const size_t slot_bytes = ExpertShape(experts_, chosen_[0]).slot_bytes();
  std::erase_if(chosen_, [&](int expert) { return cache_.tier(expert) != kInRam; });
  std::ranges::sort(chosen_, std::greater(), [&](int expert) { return usage_.outlook(expert); });
  for (size_t i = 0; i < chosen_.size() && divider_.can_promote(slot_bytes); ++i) {
    const size_t bytes = cache_.promote(chosen_[i]);
    if (bytes == 0) return;
    divider_.promoted(bytes);
    counts_.link_bytes += int64_t(bytes);
  }
}

// Decides who computes each expert, and gives it its places. Returns those that the device holds.
Mixture::Wave Mixture::deal_out() {
  const auto count = [&](int expert) { return routes_.counts()[expert % experts_.experts]; };
  const auto place = [&](int expert) { return Use{expert, routes_.place(expert % experts_.experts)}; };
  std::vector<int> found[kExpertTiers];
  for (const int expert : chosen_) found[cache_.tier(expert)].push_back(expert);
  for (int tier = 0; tier < kExpertTiers; ++tier) counts_.uses[tier] += int64_t(found[tier].size());

  std::vector<int>& in_ram = found[kInRam];
  const std::vector<int> sent = take_early(in_ram);
  std::ranges::stable_sort(in_ram, std::greater(), count);
  std::vector<int> counts;
  for (const int expert : in_ram) counts.push_back(count(expert));
  const ExpertShape shape(experts_, chosen_[0]);
  CpuTerms terms = cpu_terms(counts);
  // Behind a read, the halves of a split expert would only wait.
  if (splits() && found[kOnDrive].empty())
    terms.most_split = places_in_half(shape.slot_bytes() - shape.start(kDown));
  const Division division = divider_.divide(shape, counts, terms);

  // The CPU has room for the first places alone.
  on_cpu_.clear(), split_.clear(), waiting_.clear(), to_land_.clear();
  for (int i = int(in_ram.size()) - 1; i >= division.copied; --i) {
    on_cpu_.push_back(place(in_ram[i]));
    if (i < division.copied + division.split) split_.push_back(on_cpu_.back());
  }
  deal_early(sent);
  std::ranges::sort(std::span(in_ram).first(division.copied), {},
                    [&](int expert) { return cache_.address_in_ram(expert); });
  for (int i = 0; i < division.copied; ++i) waiting_.push_back(place(in_ram[i]));
  const auto unasked = std::ranges::stable_partition(
      found[kOnDrive], [&](int expert) { return cache_.has_slot_in_ram(expert); });
  counts_.predicted_uses += int64_t(found[kOnDrive].size() - unasked.size());
  const auto landed = std::ranges::stable_partition(unasked, [&](int expert) { return !lands(expert); });
  for (const int expert : std::span(found[kOnDrive].begin(), landed.begin()))
    waiting_.push_back(place(expert));
  for (const int expert : landed) to_land_.push_back(place(expert));
  Wave hits;
  for (const int expert : found[kOnDevice])
    hits.jobs.push_back(job(place(expert), cache_.on_device(expert, executor_.queue()), false));
  return hits;
}

void Mixture::run_experts() {
  if (picked_) return run_picked();
  const Flag routed_flag{host_.as<uint32_t>() + at_.flag, ticket_};
  for (Spinner spinner; !routed_flag.raised(); spinner.pause()) {
    if (spinner.turns() > Spinner::kTurnsBeforeSleep)
      executor_.queue().synchronize();  // which tells of a failure
  }
  // The device has waited for the CPU's last layer, whose table and slots this thread now takes over.
  if (cpu_done_.word) std::ignore = cpu_done_.raised();
  if (routing_) {
    routes_.take(picks(host_), rows_);
  } else {
    routes_.choose(routed().routing, layout_.host_vector(routed().selection_bias),
                   host_.as<float>() + at_.logits, rows_);
  }
  routes_.list_chosen(first_expert(), chosen_);
  cache_.hold(chosen_, {sweeps(), repeats_layer()});
  const Wave hits = deal_out();
  Choice* choices = reinterpret_cast<Choice*>(host_.as<float>() + at_.table);
  routes_.write(choices, reinterpret_cast<int*>(choices + rows_ * experts_.active));

  cpu_done_ = posts_input() ? start_cpu() : Flag{};
  if (!posts_input() && !on_cpu_.empty()) fetch_input();
  usage_.observe(sets_[layer_], routes_.counts(), rows_);
  downs_ = run_waves(hits, cpu_done_);
  if (!posts_input()) cpu_done_ = start_cpu();
  read_next_layer();
  send_early();
}

void Mixture::combine() {
  const Combination combination{reinterpret_cast<Choice*>(device_memory_->as<float>() + at_.table),
                                activations_.buffer(routed().buffers[kDown]),
                                activations_.buffer(routed().out), layout_.network.width(routed().out),
                                experts_.active};
  if (picked_) return routing_->combine_picked(combination, picks(*device_memory_));
  finish_cpu();
  executor_.combine(combination);
  if (transit_) promote();
  note_routes();
}

void Mixture::note_routes() {
  if (layer_ == 0 && first_row_ == 0) all_routes_.clear(), counts_.rows += pass_rows_;
  if (layer_ >= own_layers_) return;
  all_routes_.insert(all_routes_.end(), routes_.chosen().begin(), routes_.chosen().end());
}

}  // namespace ntx
