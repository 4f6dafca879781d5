#include "graph/sizes.h"

#include <map>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "graph/cpu_helper.h"

namespace ntx {
namespace {

size_t float_bytes(int rows, int width) { return round_up(sizeof(float) * rows * width, 256); }

StateLayout state_of(const Network& network, const Limits& limits) {
  require(limits.window_frames.size() == network.groups.size(), "each group has its frames");
  StateLayout state{
      {}, limits.kv_pages, limits.spilled_pages, !limits.drops_for_context, limits.spilled_frames};
  for (size_t i = 0; i < network.groups.size(); ++i) {
    state.groups.push_back({network.groups[i], 0, limits.window_frames[i]});
    state.groups[i].shape.quantized = limits.kv_quantized && !network.groups[i].is_index;
  }
  const auto count_layer = [&](const auto& operation) {
    int& layers = state.groups.at(operation.group).layers;
    layers = greater(layers, operation.layer + 1);
  };
  network.for_each<Attend>(count_layer);
  network.for_each<Select>(count_layer);
  network.for_each<Pool>(count_layer);
  return state;
}

Demands demands_of(const Network& network, const Limits& limits, const StateLayout& state) {
  Demands demands;
  demands.context = limits.context;
  demands.max_rows = limits.rows_at_once();
  demands.max_logit_rows = limits.max_logit_rows;
  demands.vocab_size = network.width(network.logits);
  const auto multiply = [&](int width) {
    demands.widest_input = greater(demands.widest_input, width);
    demands.input_multiple = std::gcd(demands.input_multiple, width);
  };
  network.for_each<Project>([&](const Project& project) {
    multiply(project.heads.count > 0 ? project.heads.width : network.width(project.input));
    if (project.heads.count > 0) demands.widest_head = greater(demands.widest_head, project.heads.width);
    int outputs = 0;
    for (const Target& target : project.targets) outputs += target.rows;
    demands.widest_output = greater(demands.widest_output, outputs);
  });
  for (const RoutedLayer& layer : network.routed)
    multiply(network.width(layer.input)), multiply(layer.ffn_width);
  for (const RopeTable& rope : network.ropes) demands.rotations += int(rope.frequencies.size());
  for (const StateGroup& group : state.groups) {
    demands.groups.push_back(group.shape);
    // The CPU's share of attention comes back where its share of a product does.
    demands.widest_output = greater(demands.widest_output, group.shape.query_width());
  }
  if (const auto* look_up = network.first<LookUp>()) demands.table_rows = int(look_up->sizes.size());
  network.for_each<Position>([&](const Position&) { ++demands.table_rows; });
  network.for_each<Select>(
      [&](const Select& select) { demands.index_heads = greater(demands.index_heads, select.heads); });
  if (const auto* delta = network.first<Delta>()) demands.delta_head_size = delta->head_size;
  network.for_each<Choose>([&](const Choose& choose) {
    demands.choosing_heads = greater(demands.choosing_heads, network.width(choose.weights));
    demands.choosing_size = network.groups.at(choose.group).head_size;
  });
  demands.has_tracks = !network.tracks.empty();
  demands.guesses = limits.guesses;
  demands.exact = limits.exact;
  return demands;
}

RecurrentLayout place_tracks(const Network& network, const Limits& limits,
                             std::vector<Sizes::TrackPlace>& places) {
  RecurrentLayout layout{0, 0, limits.device_states, limits.host_states, limits.guesses};
  const auto take = [](size_t& end, int rows, int width) {
    return std::exchange(end, end + float_bytes(rows, width));
  };
  for (const Remembered& track : network.tracks)
    places.push_back(
        {take(layout.state_bytes, track.back, track.width), 0, take(layout.entry_bytes, 1, track.width)});
  network.for_each<Delta>([&](const Delta& delta) {
    places.at(delta.track).matrices =
        take(layout.state_bytes, delta.value_heads * delta.head_size, delta.value_size);
  });
  return layout;
}

}  // namespace

BufferPlaces::BufferPlaces(const Network& network, const Limits& limits, const StateLayout& state,
                           const Demands& demands, const Device& device, int rows, int slice_rows,
                           bool stages)
    : rows(rows), at_once(lesser(rows, slice_rows)), stages(stages || limits.own_rows == 0) {
  int heads = 0;
  size_t staged_page = 0;
  for (const StateGroup& group : state.groups) {
    heads = greater(heads, group.shape.heads);
    if (group.frames == 0) staged_page = greater(staged_page, group.shape.layer_bytes());
  }

  // Scope 0 lasts through the pass. The others take turns in the room behind it.
  std::map<int, size_t> ends{{0, float_bytes(CpuHelper::kMaxRows, heads)}};
  selection = ends[0];
  if (demands.index_heads > 0) ends[0] += float_bytes(at_once, BlockChoice::words_for(limits.context));
  for (const Buffer& buffer : network.buffers) {
    buffers.push_back(ends[buffer.scope]);
    const int held = buffer.scope == 0 ? rows : at_once;
    ends[buffer.scope] +=
        float_bytes(buffer.logit_rows ? lesser(held, limits.max_logit_rows) : held, buffer.width);
  }
  const size_t lasting = std::exchange(ends[0], 0);
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (network.buffers[i].scope != 0) buffers[i] += lasting;
    end = greater(end, lasting + ends[network.buffers[i].scope]);
  }

  // Staging gets at least the room that only the feed-forward networks use.
  network.for_each<Attend>([&](const Attend& attend) {
    staging = greater(staging, lasting + ends[network.buffers.at(attend.qkv).scope]);
  });
  if (!device.is_host() && staged_page > 0) {
    if (this->stages) end = greater(end, staging + limits.staged_pages * staged_page);
    staged_pages = int(lesser<size_t>(limits.spilled_pages, (end - staging) / staged_page));
  }
  scratch = round_up(end, 256);
  end = scratch + round_up(device.pass_scratch_bytes(demands, at_once), 256);
}

Sizes::Sizes(const Network& network, const Limits& limits, const Device& device)
    : state(state_of(network, limits)),
      demands(demands_of(network, limits, state)),
      own(network, limits, state, demands, device, limits.own_rows > 0 ? limits.own_rows : limits.max_rows,
          limits.rows_at_once(), false),
      longest(network, limits, state, demands, device, limits.max_rows, limits.rows_at_once(), true) {
  demands.staged_pages = longest.staged_pages;
  recurrent = place_tracks(network, limits, tracks);
}

}  // namespace ntx
