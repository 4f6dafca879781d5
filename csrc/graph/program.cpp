#include "graph/program.h"

#include <algorithm>

namespace ntx {
namespace {

// Turns the numbers in an operation into addresses.
struct Binder {
  using Step = Program::Step;

  const ModelLayout& layout;
  const Network& network;
  const Sizes& sizes;
  const Weights& weights;
  const Activations& activations;
  uint8_t* journal;
  Schedule& schedule;
  mutable int positions = 0;

  Step operator()(const Embed& embed) const { return embedding(embed.matrix, embed.scale, embed.out); }
  Step operator()(const Position& op) const {
    return Embedding{WeightType::F32, network.width(op.out), 1, activations.buffer(op.out), ++positions};
  }
  Step operator()(const LookUp& op) const {
    return TableRows{embedding(op.matrix, op.scale, op.out), int(op.sizes.size())};
  }
  Step operator()(const Project& project) const { return schedule.add(project); }

  Step operator()(const Attend& attend) const {
    const KvShape& shape = sizes.demands.groups[attend.group];
    return AttentionStep{{.shape = shape,
                          .group = attend.group,
                          .layer_offset = attend.layer * shape.layer_bytes(),
                          .rope = network.rope(attend.rope),
                          .scale = attend.scale,
                          .norm_epsilon = attend.norm_epsilon,
                          .qkv = activations.buffer(attend.qkv),
                          .query_norm = weights.vector(attend.query_norm),
                          .key_norm = weights.vector(attend.key_norm),
                          .sinks = attend.row_sinks == kAbsent ? weights.vector(attend.sinks)
                                                               : activations.buffer(attend.row_sinks),
                          .out = activations.buffer(attend.out),
                          .staging = activations.staging(),
                          .selection = shape.sparse ? activations.selection() : BlockChoice{},
                          .only_stores = attend.only_stores,
                          .exact = layout.limits.exact,
                          .only_reads = attend.only_reads,
                          .sink_stride = attend.row_sinks == kAbsent ? 0 : shape.heads,
                          .bias = shape.biased ? bias(attend, shape.heads) : DistanceBias{},
                          .listing = listing(attend)},
                         layout.host_vector(attend.query_norm)};
  }

  Step operator()(const Select& select) const {
    const KvShape& shape = sizes.demands.groups[select.group];
    return Indexing{shape,
                    select.group,
                    select.layer * shape.layer_bytes(),
                    select.heads,
                    select.budget,
                    network.rope(select.query_rope),
                    network.rope(select.key_rope),
                    select.norm_epsilon,
                    weights.vector(select.query_norm),
                    weights.vector(select.key_norm),
                    activations.buffer(select.qk),
                    activations.selection()};
  }

  Step operator()(const Pool& pool) const {
    const Entries own = entries(pool.group, pool.layer);
    return Pooling{own,
                   track(pool.track),
                   network.tracks[pool.track].width > 2 * own.shape.head_size,
                   weights.vector(pool.biases),
                   weights.vector(pool.norm.vector),
                   pool.norm.epsilon,
                   network.rope(pool.rope),
                   activations.buffer(pool.out)};
  }

  Step operator()(const Choose& choose) const {
    return Choosing{
        entries(choose.group, choose.layer), network.width(choose.weights),
        network.width(choose.out),           activations.buffer(choose.queries),
        activations.buffer(choose.weights),  reinterpret_cast<int*>(activations.buffer(choose.out))};
  }

  Step operator()(const Compute& compute) const {
    RowWork work{
        compute.formula, compute.parts, compute.epsilon, {}, {compute.constants[0], compute.constants[1]}};
    std::ranges::transform(compute.operands, work.operands, [&](const Operand& at) -> Slice {
      if (at.buffer != kAbsent)
        return {activations.buffer(at.buffer) + at.column, network.width(at.buffer), at.step, at.size};
      return {const_cast<float*>(weights.vector(at.vector)) + at.column, 0, at.step, at.size};
    });
    const int out = compute.operands.at(0).buffer;
    work.logit_rows_only = network.buffers.at(out).logit_rows;
    if (compute.rope != kAbsent) work.rotation = network.rope(compute.rope).first;
    require(work.is_whole(), "a formula has its operands");
    return work;
  }

  Step operator()(const Convolve& op) const {
    return Convolution{track(op.track),
                       weights.vector(op.weights),
                       op.dilation,
                       activations.buffer(op.out) + op.column,
                       network.width(op.out),
                       op.accumulate,
                       weights.vector(op.bias),
                       op.linear_scale,
                       activations.buffer(op.row_taps),
                       op.row_taps == kAbsent ? 1 : network.width(op.row_taps) / Convolution::kTaps};
  }

  Step operator()(const Delta& delta) const {
    return DeltaRule{track(delta.track),
                     delta.key_heads,
                     delta.value_heads,
                     delta.head_size,
                     delta.grouped,
                     weights.vector(delta.decay_rates),
                     weights.vector(delta.step_biases),
                     delta.epsilon,
                     sizes.tracks[delta.track].matrices,
                     activations.buffer(delta.out),
                     delta.kind,
                     delta.value_size};
  }

  Step operator()(const Keep& keep) const {
    Keeping keeping;
    for (const int index : keep.tracks) keeping.tracks[keeping.count++] = track(index);
    return keeping;
  }

  Step operator()(auto routed_step) const { return routed_step; }

  Embedding embedding(int matrix, float scale, int out) const {
    return {layout.matrices[matrix].type, layout.matrices[matrix].width,
            scale * layout.matrices[matrix].scale(), activations.buffer(out)};
  }

  DistanceBias bias(const Attend& attend, int heads) const {
    const int rank = network.width(attend.bias_states) / heads;
    return {activations.buffer(attend.bias_states), weights.vector(attend.bias_table), rank,
            int(layout.vectors[attend.bias_table].size()) / rank};
  }

  Entries entries(int group, int layer) const {
    if (group == kAbsent) return {};
    return {sizes.demands.groups[group], group, layer * sizes.demands.groups[group].layer_bytes()};
  }

  Listing listing(const Attend& attend) const {
    return {attend.block, reinterpret_cast<const int*>(activations.buffer(attend.chosen)),
            attend.chosen == kAbsent ? 0 : network.width(attend.chosen),
            entries(attend.entry_group, attend.entry_layer)};
  }

  Track track(int index) const {
    const auto [buffer, width, back, column] = network.tracks[index];
    return {activations.buffer(buffer) + column,
            network.width(buffer),
            width,
            back,
            sizes.tracks[index].ring,
            journal + sizes.tracks[index].entry,
            sizes.recurrent.entry_bytes};
  }
};

}  // namespace

Program::Program(const ModelLayout& layout, const Sizes& sizes, const Weights& weights,
                 const Activations& activations, uint8_t* journal, float cpu_share)
    : starts(layout.network.layer_starts), draft_start(layout.network.draft_start) {
  Schedule schedule(layout, weights, activations, cpu_share);
  const Binder bind{layout, layout.network, sizes, weights, activations, journal, schedule};
  for (const Operation& operation : layout.network.operations) steps.push_back(std::visit(bind, operation));
  round = schedule.round();
}

bool Program::streams(std::span<const Step> steps) {
  return std::ranges::any_of(steps, [](const Step& step) {
    const Projection* projection = std::get_if<Projection>(&step);
    return projection && !projection->is_resident();
  });
}

bool Program::is_resident(std::span<const Step> steps) {
  return !streams(steps) && !has<Route, TableRows>(steps);
}

}  // namespace ntx
