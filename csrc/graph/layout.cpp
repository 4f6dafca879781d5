#include "graph/layout.h"

#include <algorithm>
#include <ranges>

#include "experts/shape.h"

namespace ntx {
namespace {

class Checker {
 public:
  Checker(const ModelLayout& layout, const Device& device)
      : layout_(layout), network_(layout.network), device_(device) {}

  void check() {
    check_state();
    const std::vector<int>& starts = network_.layer_starts;
    require(network_.layers() > 0 && std::ranges::is_sorted(starts) && starts.front() > 0 &&
                starts.back() <= network_.draft_start &&
                size_t(network_.draft_start) <= network_.operations.size(),
            "layers lie between an embedding and a head");
    require(network_.buffers.at(network_.logits).logit_rows && network_.buffers[network_.logits].scope == 0,
            "logits outlast the pass");
    require(layout_.stream.slot_bytes % kBlock == 0 && layout_.stream.slot_bytes > 2 * kBlock,
            "slots are whole blocks");
    for (const Operation& operation : network_.operations) std::visit(*this, operation);
    require(routed_steps_ == 3 * int(network_.routed.size()), "each routed layer runs");
    check_loans();
    if (!network_.routed.empty()) check_experts();
  }

  void operator()(const Embed& embed) const {
    require(embed.matrix == layout_.embed().matrix, "there is one embedding");
    matrix(embed.matrix, rows_of(embed.out), network_.width(network_.logits));
  }

  void operator()(const Position& op) const {
    const size_t size = layout_.vectors.at(op.vector).size(), width = rows_of(op.out);
    require(op.stride > 0 && width > 0 && size >= width && size % width == 0, "positions are whole rows");
    require(!network_.first<LookUp>(), "a model has learned positions or a table");
  }

  void operator()(const Project& project) const {
    require(!(project.silu || project.squared_relu) ||
                (project.up == kAbsent && project.norm.vector == kAbsent && project.heads.count == 0),
            "an input through a function has nothing else done to it");
    if (project.heads.count != 0) return check_by_head(project);
    const int width = rows_of(project.input);
    require(project.up == kAbsent || rows_of(project.up) == width, "gate and up are alike");
    require(!project.targets.empty() && project.targets.size() <= 3, "an input has one to three products");
    vector(project.norm.vector, width);
    for (const Target& target : project.targets) {
      const bool resident = matrix(target.matrix, width, target.rows).rows_a == target.rows;
      require(resident || can_stream(), "a GPU needs a ring to stream into");
      require(target.column >= 0 && target.column + target.rows <= network_.width(target.out),
              "a product fits its buffer");
      require(
          network_.buffers[target.out].logit_rows == network_.buffers.at(project.targets[0].out).logit_rows,
          "the products of an input have the same rows");
      vector(target.bias, target.rows);
    }
  }

  void operator()(const Attend& attend) const {
    const KvShape& shape = network_.groups.at(attend.group);
    require(rows_of(attend.qkv) == shape.qkv_width() && rows_of(attend.out) == shape.query_width(),
            "attention fits its buffers");
    require(network_.buffers[attend.qkv].scope == network_.buffers[attend.out].scope,
            "attention has one scope");
    require(!shape.is_index && (!shape.sparse || network_.first<Select>()),
            "sparse attention has an indexer");
    require(attend.layer >= 0 && attend.scale > 0, "attention has a layer and a scale");
    require(2 * network_.rope(attend.rope).pairs <= shape.head_size, "RoPE stays within a head");
    for (const int index : {attend.query_norm, attend.key_norm}) vector(index, shape.head_size);
    vector(attend.sinks, shape.heads);
    require(attend.row_sinks == kAbsent || (shape.biased && rows_of(attend.row_sinks) == shape.heads),
            "a row's sinks go with a bias, and each head has one");
    if (shape.biased) check_bias(attend, shape);
    if (shape.listed) check_listing(attend, shape);
  }

  void operator()(const Pool& pool) const {
    const KvShape& shape = entries(pool.group, pool.layer);
    const Remembered& from = track(pool.track);
    const int size = shape.head_size, blocks = from.width / (2 * size);
    require((from.width == 2 * size || from.width == 4 * size) && from.back == blocks * shape.block - 1 &&
                rows_of(pool.out) == size,
            "a track holds the tokens that are pooled");
    require(!network_.rope(pool.rope).split_halves && 2 * network_.rope(pool.rope).pairs <= size,
            "RoPE turns neighbours within an entry");
    needed_vector(pool.biases, shape.block * blocks * size);
    vector(pool.norm.vector, size);
  }

  void operator()(const Choose& choose) const {
    const KvShape& shape = entries(choose.group, choose.layer);
    require(shape.block >= kIndexBlock && rows_of(choose.out) > 0 &&
                rows_of(choose.queries) == rows_of(choose.weights) * shape.head_size,
            "an indexer has a weight for each query, and blocks of four tokens or more");
  }

  void operator()(const Select& select) const {
    const KvShape& shape = network_.groups.at(select.group);
    const int size = 2 * shape.head_size;
    require(
        shape.is_index && shape.block == 0 && shape.kv_heads == 1 && shape.window == 0 && select.layer >= 0,
        "an indexer has its group");
    require(select.heads > 0 && select.budget > 0 && rows_of(select.qk) == (select.heads + 2) * size,
            "an indexer fits its buffer");
    for (const int rope : {select.query_rope, select.key_rope})
      require(network_.rope(rope).split_halves && 2 * network_.rope(rope).pairs <= size,
              "an indexer's RoPE turns halves");
    for (const int index : {select.query_norm, select.key_norm}) needed_vector(index, size);
  }

  void operator()(const LookUp& op) const {
    const int heads = int(op.sizes.size()), grams = op.hashes() ? int(op.multipliers.size()) - 1 : 1;
    require(op.hashes() || (heads == 1 && op.sizes[0] == network_.width(network_.logits)),
            "a table without hashes has a row for each token");
    require(&op == network_.first<LookUp>(), "there is one table");
    require(grams > 0 && heads > 0 && heads % grams == 0 && op.starts.size() == op.sizes.size() &&
                rows_of(op.out) % heads == 0,
            "each length of n-gram has as many heads");
    const MatrixLayout& table =
        matrix(op.matrix, rows_of(op.out) / heads, layout_.matrices.at(op.matrix).rows);
    require(table.rows_a == 0, "a table is in RAM or on the drive");
    for (int head = 0; head < heads; ++head) {
      require(op.starts[head] >= 0 && op.sizes[head] > 0 && op.sizes[head] <= table.rows - op.starts[head],
              "a head's rows are in its table");
    }
  }

  void operator()(const Compute& compute) const {
    require(compute.parts > 0 && !compute.operands.empty() && compute.operands[0].buffer != kAbsent &&
                compute.operands.size() <= RowWork::kMostOperands,
            "a formula has few operands");
    require(compute.rope == kAbsent || network_.rope(compute.rope).pairs > 0, "a row's factor is a rotation");
    require(compute.formula != Formula::kRotate ||
                compute.operands[0].size == 2 * network_.rope(compute.rope).pairs,
            "each pair has its rotation");
    for (const auto [buffer, vector, column, step, count] : compute.operands) {
      const size_t room = buffer == kAbsent              ? layout_.vectors.at(vector).size()
                          : compute.operands.size() == 1 ? network_.width(buffer)
                                                         : rows_of(buffer);
      require(lesser(column, step) >= 0 && count > 0 &&
                  size_t(column) + (compute.parts - 1) * step + count <= room,
              "an operand fits its buffer");
    }
  }

  void operator()(const Convolve& op) const {
    const Remembered& from = track(op.track);
    const int back = op.weights == kAbsent ? 1 : (Convolution::kTaps - 1) * op.dilation;
    require(back > 0 && back <= from.back, "a track reaches as far back as its convolution");
    vector(op.weights, Convolution::kTaps * from.width);
    vector(op.bias, from.width);
    const int taps = op.row_taps == kAbsent ? Convolution::kTaps : rows_of(op.row_taps);
    require(taps > 0 && taps % Convolution::kTaps == 0 && from.width % (taps / Convolution::kTaps) == 0,
            "a row has taps for each head");
    fits(op.out, op.column, from.width);
  }

  void operator()(const Delta& delta) const {
    const int size = delta.head_size, heads = delta.value_heads;
    require(size > 0 && size % 32 == 0 && size <= 256 && size == network_.first<Delta>()->head_size,
            "recurrent heads have one size, a multiple of 32 up to 256");
    require(delta.key_heads > 0 && heads > 0 && heads % delta.key_heads == 0, "heads share key heads evenly");
    require(delta.kind == Rule::kScan ? delta.value_size > 0 && delta.value_size % 32 == 0
                                      : delta.value_size == size,
            "a scan's values come in 32s, and the delta rule's matrices are square");
    const bool by_channel = delta.kind == Rule::kDeltaByChannel;
    const int values = heads * delta.value_size;
    require(track(delta.track).width == DeltaRule::gate_floats(heads) + 2 * delta.key_heads * size +
                                            (by_channel ? 2 : 1) * values &&
                rows_of(delta.out) == values,
            "the delta rule fits its buffers");
    if (by_channel) return;
    for (const int index : {delta.decay_rates, delta.step_biases}) needed_vector(index, heads);
  }

  void operator()(const Keep& keep) const {
    require(!keep.tracks.empty() && keep.tracks.size() <= Keeping::kMostTracks, "one or two tracks are kept");
    for (const int index : keep.tracks) track(index);
  }

  void operator()(Route step) { routed_step(3 * step.layer); }
  void operator()(Experts step) { routed_step(3 * step.layer + 1); }
  void operator()(Combine step) { routed_step(3 * step.layer + 2); }

 private:
  bool can_stream() const { return device_.is_host() || layout_.stream.copy_slots > 0; }
  void check_by_head(const Project& project) const {
    const auto [count, width, column, input_step, output_step] = project.heads;
    require(project.targets.size() == 1 && project.up == kAbsent && project.norm.vector == kAbsent,
            "a product by head stands alone");
    const Target& target = project.targets[0];
    require(count > 0 && target.rows % count == 0 && target.bias == kAbsent && !target.accumulate,
            "each head has as many rows, and nothing is added to them");
    require(matrix(target.matrix, width, target.rows).rows_a == target.rows || can_stream(),
            "a GPU needs a ring to stream into");
    require(lesser(lesser(column, input_step), target.column) >= 0 && output_step >= target.rows / count &&
                column + (count - 1) * input_step + width <= rows_of(project.input) &&
                target.column + (count - 1) * output_step + target.rows / count <= rows_of(target.out),
            "each head fits its buffers");
  }

  void check_bias(const Attend& attend, const KvShape& shape) const {
    const int states = rows_of(attend.bias_states), rank = states / shape.heads;
    require(!shape.listed && rank > 0 && states % (4 * shape.heads) == 0 &&
                layout_.vectors.at(attend.bias_table).size() % rank == 0,
            "a bias by distance has a rank, in fours");
  }

  void check_listing(const Attend& attend, const KvShape& shape) const {
    require(shape.latent && shape.kv_heads == 1 && !shape.sparse && attend.block >= 0,
            "listed keys are latent");
    if (attend.entry_group == kAbsent) {
      require(attend.block == 0 || shape.window == 0, "the keys of chosen blocks are still in the cache");
    } else {
      const KvShape& pooled = entries(attend.entry_group, attend.entry_layer);
      require(pooled.block == attend.block && pooled.head_size == shape.head_size,
              "entries are like the keys");
    }
    bool is_written = attend.chosen == kAbsent || attend.only_stores;
    for (const Operation& earlier : network_.operations) {
      if (std::get_if<Attend>(&earlier) == &attend) break;
      if (const Choose* choose = std::get_if<Choose>(&earlier); choose && choose->out == attend.chosen)
        is_written = network_.groups.at(choose->group).block == attend.block;
    }
    require(is_written, "an indexer has chosen blocks of that size");
  }

  const KvShape& entries(int group, int layer) const {
    const KvShape& shape = network_.groups.at(group);
    require(shape.is_index && shape.latent && shape.kv_heads == 1 && shape.window == 0 && layer >= 0 &&
                shape.head_size % 8 == 0 && shape.head_size <= 512 && shape.block > 1 &&
                (kPageSize % shape.block == 0 || shape.block % kPageSize == 0),
            "entries have a group of their own, and their blocks fit the pages");
    return shape;
  }

  void routed_step(int number) {
    require(number == routed_steps_++, "routed layers run one at a time, in order");
  }

  // The width of a buffer that has all the rows of a pass.
  int rows_of(int buffer) const {
    require(!network_.buffers.at(buffer).logit_rows, "only products write logits");
    return network_.width(buffer);
  }

  const MatrixLayout& matrix(int index, int width, int rows) const {
    const MatrixLayout& found = layout_.matrices.at(index);
    const BlockShape block = block_shape(found.type);
    require(block.weights > 0 && width > 0 && width % block.weights == 0,
            "a row is whole blocks of a known type");
    require(found.width == width && found.rows == rows, "a matrix has the wrong shape");
    require(found.rows_a >= 0 && found.rows_b >= 0 && found.rows_c() >= 0, "tiers share out a matrix's rows");
    return found;
  }

  void vector(int index, int size) const {
    require(index == kAbsent || layout_.vectors.at(index).size() == size_t(size),
            "a vector has the wrong size");
  }

  void needed_vector(int index, int size) const {
    require(index != kAbsent, "a vector is missing");
    vector(index, size);
  }

  // Kernels take these floats four at a time.
  void fits(int buffer, int column, int width) const {
    require(column >= 0 && width > 0 && column + width <= rows_of(buffer) &&
                (column | width | rows_of(buffer)) % 4 == 0,
            "columns lie within their buffer, in fours");
  }

  const Remembered& track(int index) const {
    const Remembered& found = network_.tracks.at(index);
    require(found.back >= 0, "a track reaches back");
    fits(found.buffer, found.column, found.width);
    return found;
  }

  void check_state() const {
    const Limits& limits = layout_.limits;
    require(network_.tracks.empty() ||
                (limits.device_states > 0 && limits.host_states >= 0 && limits.guesses >= 0),
            "recurrent layers have a state on the device");
    require(limits.context > 0 && limits.kv_pages > 0 && limits.max_rows > 0 && limits.max_logit_rows > 0,
            "limits are positive");
    require(limits.own_rows >= 0 && limits.own_rows <= limits.max_rows, "own_rows is at most max_rows");
    require(limits.slice_rows == 0 || (limits.slice_rows >= greater(limits.own_rows, kMostPickedRows) &&
                                       limits.slice_rows < limits.max_rows),
            "a slice is no short pass, and shorter than the longest");
    require(limits.slice_rows == 0 ||
                (!network_.routed.empty() && layout_.stream.copy_slots + layout_.stream.read_slots == 0),
            "only a mixture that streams nothing but experts is taken in slices");
    require(limits.spilled_pages >= 0 && limits.spilled_pages < limits.kv_pages && limits.staged_pages >= 0,
            "some KV pages stay on the device");
    for (size_t i = 0; i < network_.groups.size(); ++i) {
      const KvShape& shape = network_.groups[i];
      require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads % shape.kv_heads == 0,
              "heads share KV heads evenly");
      require(!limits.kv_quantized || shape.head_size % KvShape::kGroup == 0,
              "such a KV cache needs whole groups");
      require(!shape.both_ways || (shape.window == 0 && !shape.sparse), "an encoder's rows see all");
      require(shape.block == 0 || shape.is_index, "nothing attends to entries alone");
      const int frames = limits.window_frames.at(i);
      require(shape.window >= 0 && frames >= 0 && (frames == 0 || shape.window > 0),
              "only a window has an arena of its own");
    }
  }

  void check_loans() const {
    std::vector<bool> lent(layout_.matrices.size());
    for (const Loan& loan : layout_.loans | std::views::join) {
      require((loan.matrix == kAbsent) != (loan.pool == kAbsent), "a loan is of a matrix or of a pool");
      if (loan.matrix == kAbsent) continue;
      require(layout_.matrices.at(loan.matrix).rows_a > 0 && !lent[loan.matrix] &&
                  loan.matrix != layout_.embed().matrix,
              "a matrix lends its tier A once, and the embedding never");
      require(can_stream(), "a GPU needs a ring to stream into");
      lent[loan.matrix] = true;
    }
    for (const Borrower borrower : {kContext, kLongPass}) {
      require(!layout_.drops(borrower) || layout_.stream.read_slots > 0 ||
                  std::ranges::count(layout_.loans[borrower], kAbsent, &Loan::pool) == 0,
              "a matrix that is left to the drive needs a ring to be read into");
    }
    require(std::ranges::count(layout_.loans[kRecurrent], kAbsent, &Loan::pool) == 0,
            "only experts lend to recurrent states");
  }

  void check_routed(const RoutedLayer& layer) const {
    const int width = rows_of(layer.input), experts = layer.experts;
    require(experts == network_.routed[0].experts && layer.active == network_.routed[0].active,
            "all routed layers have as many experts");
    require(layer.active > 0 && layer.routing.can_choose(layer.active, experts),
            "a row chooses some of the experts");
    require(rows_of(layer.out) == width && width == rows_of(network_.routed[0].input),
            "routed layers have one width");
    const int router_width = rows_of(layer.router_input);
    require(router_width == rows_of(network_.routed[0].router_input), "routers have one width");
    vector(layer.norm.vector, width);
    vector(layer.router_norm.vector, router_width);
    needed_vector(layer.router, experts * router_width);
    vector(layer.token_experts, layer.active * network_.width(network_.logits));
    require(layer.activation.is_gated() == (layer.matrices[kUp] != kAbsent), "a gate has its up matrix");
    for (const int index : {layer.router_bias, layer.selection_bias}) vector(index, experts);
    for (const ExpertPart part : {kGate, kUp, kDown}) {
      const int outputs = part == kDown ? width : layer.ffn_width;
      if (part != kUp || layer.activation.is_gated())
        matrix(layer.matrices[part], part == kDown ? layer.ffn_width : width, experts * outputs);
      vector(layer.biases[part], experts * outputs);
      require(rows_of(layer.buffers[part]) == layer.active * outputs, "each choice has its place");
    }
  }

  void check_experts() const {
    for (const RoutedLayer& layer : network_.routed) check_routed(layer);
    const ExpertOptions& options = layout_.experts;
    const int experts = network_.routed[0].experts, layers = std::ranges::max(network_.expert_sets()) + 1;
    require(options.usage.empty() || options.usage.size() == size_t(layers) * experts,
            "usage covers every expert");
    require(options.predicted >= 0 && options.predicted <= experts,
            "no more experts are predicted than there are");
    require(options.predicted_layers > 0 && options.predicted_layers < kMaxRouters,
            "the predicting routers fit one launch");
    require(options.rates.empty() || layout_.limits.helper_threads > 0, "the CPU needs threads to help");
    std::vector<int> pooled(layers), lent(options.pools.size());
    for (const Loan& loan : layout_.loans | std::views::join) {
      if (loan.pool == kAbsent) continue;
      require(loan.slots > 0, "a loan has slots");
      lent.at(loan.pool) += loan.slots;
    }
    for (size_t i = 0; i < options.pools.size(); ++i) {
      const ExpertPool& pool = options.pools[i];
      for (const int layer : pool.layers) ++pooled.at(layer);
      require(!pool.layers.empty() && pool.device_slots >= lent[i] && pool.host_slots >= 0,
              "a pool has layers and slots");
      if (size_t(pool.device_slots - lent[i]) >= pool.layers.size() * experts) continue;
      require(pool.host_slots > 0, "experts outside the device need a slot in RAM");
      require(device_.is_host() || options.transit_bytes > 0, "a GPU needs room for experts to pass through");
    }
    require(std::ranges::count(pooled, 1) == layers, "each layer is in one pool");
  }

  const ModelLayout& layout_;
  const Network& network_;
  const Device& device_;
  int routed_steps_ = 0;
};

}  // namespace

ExpertLayout ModelLayout::expert_layout() const {
  ExpertLayout layout{0, 0, {}, experts, stream, {}};
  const std::vector<int> sets = network.expert_sets();
  for (size_t i = 0; i < sets.size(); ++i) {
    if (sets[i] < layout.layer_count()) continue;
    const RoutedLayer& layer = network.routed[i];
    layout.experts = layer.experts, layout.active = layer.active;
    const auto& [gate, up, down] = layer.matrices;
    layout.layers.push_back({matrices[gate], up == kAbsent ? MatrixLayout{} : matrices[up], matrices[down]});
    layout.runs.push_back(int(std::ranges::count(sets, sets[i])));
  }
  for (const Borrower borrower : {kContext, kLongPass, kRecurrent, kWindow}) {
    for (int i = 0; i < int(loans[borrower].size()); ++i) {
      const Loan& loan = loans[borrower][i];
      if (loan.pool != kAbsent) layout.loans.push_back({borrower, i, loan.pool, loan.slots});
    }
  }
  return layout;
}

std::vector<size_t> ModelLayout::loan_sizes(Borrower borrower) const {
  const ExpertLayout routed = expert_layout();
  std::vector<size_t> sizes;
  for (const Loan& loan : loans[borrower]) {
    sizes.push_back(loan.pool == kAbsent ? matrices[loan.matrix].range(0, matrices[loan.matrix].rows_a).bytes
                                         : loan.slots * slot_bytes(routed, experts.pools.at(loan.pool)));
  }
  return sizes;
}

ModelLayout checked_layout(ModelLayout layout, const Device& device) {
  Checker(layout, device).check();
  return layout;
}

}  // namespace ntx
