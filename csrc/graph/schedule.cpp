#include "graph/schedule.h"

#include <cmath>
#include <map>

namespace ntx {
namespace {

constexpr double kSliver = 0.1;  // of a layer's share

}  // namespace

size_t weight_bytes(std::span<const Product> products, int width) {
  size_t bytes = 0;
  for (const Product& product : products) bytes += block_shape(product.type).bytes_for(width) * product.rows;
  return bytes;
}

// The link fetches only a few pieces ahead, and loans leave some layers more in RAM than others. So each
// layer is shared out by itself.
Schedule::Schedule(const ModelLayout& layout, const Weights& weights, const Activations& activations,
                   float cpu_share)
    : layout_(layout), weights_(weights), activations_(activations), cpu_rows_(layout.matrices.size()) {
  const std::span operations(layout.network.operations);
  int first = 0;
  double owed = 0;
  for (const int end : layout.network.layer_starts) {
    owed = share_out(operations.subspan(first, end - first), cpu_share, owed);
    first = end;
  }
  share_out(operations.subspan(first, layout.network.draft_start - first), cpu_share, owed);
}

// Each projection that the CPU has a part in costs a hand-over, so its share is packed into as few as will
// hold it, in the order of their ranks. A sliver would not repay one, so it is owed to the next layer.
double Schedule::share_out(std::span<const Operation> operations, float cpu_share, double owed) {
  std::map<int, std::vector<int>> groups;
  for (const Operation& operation : operations) {
    const Project* project = std::get_if<Project>(&operation);
    if (!project || project->heads.count > 0) continue;  // one by head is too small to repay a hand-over
    for (const Target& target : project->targets) groups[project->share_rank].push_back(target.matrix);
  }
  const auto pinned_bytes = [&](const std::vector<int>& group) {
    double bytes = 0;
    for (const int index : group) bytes += layout_.matrices[index].range(0, pinned_rows(index)).bytes;
    return bytes;
  };
  double wanted = owed;
  for (const auto& [rank, group] : groups) wanted += cpu_share * pinned_bytes(group);
  const double sliver = kSliver * wanted;
  for (const auto& [rank, group] : groups) {
    const double available = pinned_bytes(group), taken = lesser(wanted, available);
    if (taken <= 0 || (taken < available && taken < sliver)) continue;
    for (const int index : group) cpu_rows_[index] = int(std::lround(pinned_rows(index) * taken / available));
    wanted -= taken;
  }
  return wanted;
}

int Schedule::pinned_rows(int matrix) const {
  return layout_.matrices[matrix].rows_b +
         (weights_.is_lent(matrix) && weights_.tier_a(matrix) ? layout_.matrices[matrix].rows_a : 0);
}

Product Schedule::product(const Target& target, RowRange rows, const uint8_t* weights) const {
  const float* bias = weights_.vector(target.bias);
  return {weights,
          layout_.matrices[target.matrix].type,
          rows.count,
          bias ? bias + rows.first : nullptr,
          activations_.buffer(target.out) + target.column + rows.first,
          layout_.network.width(target.out),
          target.accumulate,
          layout_.matrices[target.matrix].scale(),
          rows.first};
}

void Schedule::stream(Projection& projection, const Target& target, RowRange rows, const uint8_t* pinned) {
  if (rows.count == 0) return;
  const MatrixLayout& matrix = layout_.matrices[target.matrix];
  const int most = int(lesser<size_t>(layout_.stream.piece_bytes() / matrix.row_bytes(), matrix.rows));
  require(most > 0, "a slot must hold a row");
  // Pieces of one size, in whole tiles of the kernels where a slot has room for those.
  const int step = most >= 2048 ? 2048 : most >= 128 ? 128 : most >= 8 ? 8 : 1;
  const int pieces = ceil_div(rows.count, most / step * step);
  const int piece_rows = round_up(ceil_div(rows.count, pieces), step);
  for (int done = 0; done < rows.count; done += piece_rows) {
    const RowRange part{rows.first + done, lesser(piece_rows, rows.count - done)};
    projection.streamed.push_back(product(target, part, nullptr));
    round_.push_back(
        {matrix.range(part.first, part.count), pinned ? pinned + done * matrix.row_bytes() : nullptr});
  }
}

void Schedule::add_pinned(Projection& projection, const Target& target, RowRange rows, const uint8_t* pinned,
                          int for_cpu) {
  const RowRange linked{rows.first, rows.count - for_cpu};
  if (layout_.stream.copy_slots > 0) {
    stream(projection, target, linked, pinned);
  } else if (linked.count > 0) {
    projection.resident.push_back(product(target, linked, pinned));
  }
  if (for_cpu == 0) return;
  pinned += linked.count * layout_.matrices[target.matrix].row_bytes();
  projection.shared.push_back(product(target, {linked.first + linked.count, for_cpu}, pinned));
}

Projection Schedule::add(const Project& project) {
  Projection projection;
  projection.name = project.name.c_str();
  projection.input = {.values = activations_.buffer(project.input),
                      .width = layout_.network.width(project.input),
                      .norm = weights_.vector(project.norm.vector),
                      .norm_epsilon = project.norm.epsilon,
                      .up = activations_.buffer(project.up),
                      .logit_rows_only = layout_.network.buffers[project.targets[0].out].logit_rows,
                      .clamped = project.clamped,
                      .silu = project.silu,
                      .squared_relu = project.squared_relu};
  if (const Heads& heads = project.heads; heads.count > 0) {
    Input& input = projection.input;
    input.by_head = {project.targets[0].rows / heads.count, input.width, heads.input_step, heads.output_step};
    input.values += heads.column, input.width = heads.width;
  }
  projection.host_norm = layout_.host_vector(project.norm.vector);
  for (const Target& target : project.targets) {
    const MatrixLayout& matrix = layout_.matrices[target.matrix];
    projection.input.total_outputs += matrix.rows;
    const RowRange a{0, matrix.rows_a}, b{a.count, matrix.rows_b}, c{a.count + b.count, matrix.rows_c()};
    const int for_cpu = cpu_rows_[target.matrix];
    if (!weights_.tier_a(target.matrix)) {
      stream(projection, target, a, nullptr);
    } else if (weights_.is_lent(target.matrix)) {
      add_pinned(projection, target, a, weights_.tier_a(target.matrix), greater(0, for_cpu - b.count));
    } else if (a.count > 0) {
      projection.resident.push_back(product(target, a, weights_.tier_a(target.matrix)));
    }
    add_pinned(projection, target, b, weights_.tier_b(target.matrix), lesser(for_cpu, b.count));
    stream(projection, target, c, nullptr);
  }
  return projection;
}

}  // namespace ntx
