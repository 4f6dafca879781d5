// A model's arithmetic: a flat list of coarse operations over numbered buffers. ntx/blocks/operations.py has
// the same structures, and says what each field means.
#pragma once

#include <algorithm>
#include <string>
#include <variant>

#include "core/backend.h"
#include "experts/routes.h"

namespace ntx {

constexpr int kAbsent = -1;

struct Buffer {
  int width;
  int scope;
  bool logit_rows;
};

struct Norm {
  int vector = kAbsent;
  float epsilon = 0;
};

struct Embed {
  int matrix, out;
  float scale;
};

struct Position {
  int vector, out, stride;
};

struct Target {
  int matrix, rows, out, column, bias;
  bool accumulate;
};

struct Heads {
  int count, width, column, input_step, output_step;
};

struct Project {
  std::string name;
  int input, up;
  Norm norm;
  bool clamped;
  std::vector<Target> targets;
  int share_rank;
  Heads heads;  // a count of 0 for ordinary matrices
  bool silu, squared_relu;
};

struct Attend {
  int qkv, out, group, layer, rope;
  float scale, norm_epsilon;
  int query_norm, key_norm, sinks;
  bool only_stores, only_reads;
  int row_sinks, bias_states, bias_table;
  int block, chosen, entry_group, entry_layer;
};

struct Pool {
  int track, out, group, layer, biases, rope;
  Norm norm;
};

struct Choose {
  int queries, weights, out, group, layer;
};

struct Select {
  int qk, group, layer, heads, budget, query_rope, key_rope, query_norm, key_norm;
  float norm_epsilon;
};

struct LookUp {
  int matrix, out, end_token;
  std::vector<uint64_t> multipliers;
  std::vector<int> starts, sizes;
  float scale;

  bool hashes() const { return !multipliers.empty(); }
};

struct Operand {
  int buffer, vector, column, step, size;
};

struct Compute {
  Formula formula;
  int parts;
  float epsilon;
  std::vector<Operand> operands;
  int rope;
  std::array<float, 2> constants;
};

struct Remembered {
  int buffer, width, back, column;
};

struct Convolve {
  int track, weights, dilation, out, column;
  bool accumulate;
  int bias, row_taps;
  float linear_scale;
};

struct Delta {
  int track, out, key_heads, value_heads, head_size;
  bool grouped;
  int decay_rates, step_biases;
  float epsilon;
  Rule kind;
  int value_size;
};

struct Keep {
  std::vector<int> tracks;
};

// The three steps of a routed layer. Other operations may stand between them, and then run meanwhile.
struct Route {
  int layer;
};
struct Experts {
  int layer;
};
struct Combine {
  int layer;
};

using Operation = std::variant<Embed, Position, Project, Attend, Select, Pool, Choose, LookUp, Compute,
                               Convolve, Delta, Keep, Route, Experts, Combine>;

struct RoutedLayer {
  int input, router_input, out;
  Norm norm, router_norm;
  int experts, active, ffn_width;
  Routing routing;
  int router, router_bias, selection_bias, token_experts;
  std::array<int, kExpertParts> matrices, biases, buffers;
  bool clamped;
  Activation activation;
};

struct RopeTable {
  std::vector<float> frequencies;
  float magnitude;
  bool split_halves;
  int shift;
  float growth;
  int period;
  bool smooth;
};

struct Network {
  std::vector<Buffer> buffers;
  int stream = 0, logits = 0;  // buffers
  std::vector<RopeTable> ropes;
  std::vector<KvShape> groups;
  std::vector<RoutedLayer> routed;
  std::vector<Remembered> tracks;
  std::vector<Operation> operations;
  std::vector<int> layer_starts;  // and then where the head starts
  int draft_start = 0;            // where the model's own operations end

  int layers() const { return int(layer_starts.size()) - 1; }
  int width(int buffer) const { return buffers.at(buffer).width; }
  // For each routed layer, the number of its set of experts. A layer that runs again has the same.
  std::vector<int> expert_sets() const {
    std::vector<int> sets;
    int count = 0;
    for (const RoutedLayer& layer : routed) {
      const size_t first = std::ranges::find(routed, layer.matrices, &RoutedLayer::matrices) - routed.begin();
      sets.push_back(first < sets.size() ? sets[first] : count++);
    }
    return sets;
  }
  Rope rope(int index) const {
    if (index == kAbsent) return {};
    Rope rope{0, int(ropes.at(index).frequencies.size()), ropes[index].split_halves};
    for (int earlier = 0; earlier < index; ++earlier) rope.first += int(ropes[earlier].frequencies.size());
    return rope;
  }

  template <class Kind>
  const Kind* first() const {
    for (const Operation& operation : operations) {
      if (const Kind* found = std::get_if<Kind>(&operation)) return found;
    }
    return nullptr;
  }

  template <class Kind, class Visit>
  void for_each(Visit visit) const {
    for (const Operation& operation : operations) {
      if (const Kind* found = std::get_if<Kind>(&operation)) visit(*found);
    }
  }
};

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace ntx
