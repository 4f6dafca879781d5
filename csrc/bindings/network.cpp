// Reads the structures of ntx/blocks/operations.py, field by field.
#include "graph/network.h"

#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "core/error.h"

namespace py = pybind11;

namespace ntx {
namespace {

template <class T>
void read(py::handle from, T& to) {
  to = from.cast<T>();
}
template <class T>
void read(py::handle from, std::vector<T>& to);

#define NTX_READ(field) read(from.attr(#field), to.field)

void read(py::handle from, Buffer& to) { NTX_READ(width), NTX_READ(scope), NTX_READ(logit_rows); }
void read(py::handle from, Norm& to) { NTX_READ(vector), NTX_READ(epsilon); }
void read(py::handle from, RopeTable& to) {
  NTX_READ(frequencies), NTX_READ(magnitude), NTX_READ(split_halves), NTX_READ(shift);
  NTX_READ(growth), NTX_READ(period), NTX_READ(smooth);
}
void read(py::handle from, KvShape& to) {
  NTX_READ(heads), NTX_READ(kv_heads), NTX_READ(head_size), NTX_READ(window);
  NTX_READ(gated), NTX_READ(sparse), NTX_READ(is_index), NTX_READ(latent), NTX_READ(both_ways);
  NTX_READ(biased), NTX_READ(listed), NTX_READ(block);
}

void read(py::handle from, Routing& to) {
  NTX_READ(sigmoid), NTX_READ(normalised), NTX_READ(scale), NTX_READ(groups), NTX_READ(kept_groups);
  NTX_READ(softplus);
}

void read(py::handle from, Formula& to) { to = Formula(from.cast<int>()); }
void read(py::handle from, Rule& to) { to = Rule(from.cast<int>()); }
void read(py::handle from, Activation& to) {
  NTX_READ(formula);
  std::ranges::copy(from.attr("constants").cast<std::array<float, 2>>(), to.constants);
}

void read(py::handle from, RoutedLayer& to) {
  NTX_READ(input), NTX_READ(out), NTX_READ(norm), NTX_READ(experts), NTX_READ(active), NTX_READ(ffn_width);
  NTX_READ(routing), NTX_READ(router), NTX_READ(router_bias), NTX_READ(selection_bias);
  NTX_READ(matrices), NTX_READ(biases), NTX_READ(buffers), NTX_READ(clamped), NTX_READ(activation);
  NTX_READ(router_norm), NTX_READ(router_input), NTX_READ(token_experts);
}

void read(py::handle from, Embed& to) { NTX_READ(matrix), NTX_READ(out), NTX_READ(scale); }
void read(py::handle from, Position& to) { NTX_READ(vector), NTX_READ(out), NTX_READ(stride); }

void read(py::handle from, Target& to) {
  NTX_READ(matrix), NTX_READ(rows), NTX_READ(out), NTX_READ(column), NTX_READ(bias), NTX_READ(accumulate);
}

void read(py::handle from, Heads& to) {
  NTX_READ(count), NTX_READ(width), NTX_READ(column), NTX_READ(input_step), NTX_READ(output_step);
}

void read(py::handle from, Project& to) {
  NTX_READ(name), NTX_READ(input), NTX_READ(up), NTX_READ(norm), NTX_READ(clamped), NTX_READ(targets);
  NTX_READ(share_rank), NTX_READ(heads), NTX_READ(silu), NTX_READ(squared_relu);
}

void read(py::handle from, Attend& to) {
  NTX_READ(qkv), NTX_READ(out), NTX_READ(group), NTX_READ(layer), NTX_READ(rope), NTX_READ(scale);
  NTX_READ(norm_epsilon), NTX_READ(query_norm), NTX_READ(key_norm), NTX_READ(sinks), NTX_READ(only_stores);
  NTX_READ(only_reads), NTX_READ(row_sinks), NTX_READ(bias_states), NTX_READ(bias_table);
  NTX_READ(block), NTX_READ(chosen), NTX_READ(entry_group), NTX_READ(entry_layer);
}

void read(py::handle from, Pool& to) {
  NTX_READ(track), NTX_READ(out), NTX_READ(group), NTX_READ(layer), NTX_READ(biases), NTX_READ(rope),
      NTX_READ(norm);
}

void read(py::handle from, Choose& to) {
  NTX_READ(queries), NTX_READ(weights), NTX_READ(out), NTX_READ(group), NTX_READ(layer);
}

void read(py::handle from, Select& to) {
  NTX_READ(qk), NTX_READ(group), NTX_READ(layer), NTX_READ(heads), NTX_READ(budget), NTX_READ(query_rope);
  NTX_READ(key_rope), NTX_READ(query_norm), NTX_READ(key_norm), NTX_READ(norm_epsilon);
}

void read(py::handle from, LookUp& to) {
  NTX_READ(matrix), NTX_READ(out), NTX_READ(end_token), NTX_READ(multipliers), NTX_READ(starts),
      NTX_READ(sizes), NTX_READ(scale);
}

void read(py::handle from, Operand& to) {
  NTX_READ(buffer), NTX_READ(vector), NTX_READ(column), NTX_READ(step), NTX_READ(size);
}

void read(py::handle from, Compute& to) {
  NTX_READ(formula), NTX_READ(constants), NTX_READ(parts), NTX_READ(epsilon), NTX_READ(operands),
      NTX_READ(rope);
}

void read(py::handle from, Remembered& to) {
  NTX_READ(buffer), NTX_READ(width), NTX_READ(back), NTX_READ(column);
}

void read(py::handle from, Convolve& to) {
  NTX_READ(track), NTX_READ(weights), NTX_READ(dilation), NTX_READ(out), NTX_READ(column),
      NTX_READ(accumulate);
  NTX_READ(bias), NTX_READ(row_taps), NTX_READ(linear_scale);
}

void read(py::handle from, Delta& to) {
  NTX_READ(track), NTX_READ(out), NTX_READ(key_heads), NTX_READ(value_heads), NTX_READ(head_size);
  NTX_READ(grouped), NTX_READ(decay_rates), NTX_READ(step_biases), NTX_READ(epsilon);
  NTX_READ(kind), NTX_READ(value_size);
}

void read(py::handle from, Operation& to) {
  const std::string kind = py::str(py::type::handle_of(from).attr("__name__"));
  if (kind == "Embed") return read(from, to.emplace<Embed>());
  if (kind == "Position") return read(from, to.emplace<Position>());
  if (kind == "Project") return read(from, to.emplace<Project>());
  if (kind == "Attend") return read(from, to.emplace<Attend>());
  if (kind == "Select") return read(from, to.emplace<Select>());
  if (kind == "Pool") return read(from, to.emplace<Pool>());
  if (kind == "Choose") return read(from, to.emplace<Choose>());
  if (kind == "LookUp") return read(from, to.emplace<LookUp>());
  if (kind == "Compute") return read(from, to.emplace<Compute>());
  if (kind == "Convolve") return read(from, to.emplace<Convolve>());
  if (kind == "Delta") return read(from, to.emplace<Delta>());
  if (kind == "Keep") return read(from.attr("tracks"), to.emplace<Keep>().tracks);
  if (kind == "Route") return read(from.attr("layer"), to.emplace<Route>().layer);
  if (kind == "Experts") return read(from.attr("layer"), to.emplace<Experts>().layer);
  require(kind == "Combine", "unknown operation");
  read(from.attr("layer"), to.emplace<Combine>().layer);
}

template <class T>
void read(py::handle from, std::vector<T>& to) {
  for (const py::handle item : from) read(item, to.emplace_back());
}

}  // namespace

void bind_network(py::module_& module) {
  py::class_<Network>(module, "Network").def(py::init([](const py::object& from) {
    Network to;
    NTX_READ(buffers), NTX_READ(stream), NTX_READ(logits), NTX_READ(ropes), NTX_READ(groups),
        NTX_READ(routed);
    NTX_READ(operations), NTX_READ(tracks), NTX_READ(layer_starts), NTX_READ(draft_start);
    return to;
  }));
}

}  // namespace ntx
