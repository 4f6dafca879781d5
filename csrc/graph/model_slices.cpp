// A pass that takes each layer in slices of its rows. Only what lasts from layer to layer needs room for all
// rows, and a layer's experts are read from the drive once for all of them. Each slice computes what it would
// as a pass of its own.
#include <algorithm>

#include "graph/model.h"

namespace ntx {
namespace {

// No cut parts a row from its parent.
std::vector<RowRange> cut_into_slices(std::span<const Row> rows, int most) {
  const int size = int(rows.size());
  std::vector<int> earliest_parent(size + 1, size);  // of the rows from each one on
  for (int row = size - 1; row >= 0; --row)
    earliest_parent[row] =
        lesser(earliest_parent[row + 1], rows[row].parent == kNoParent ? size : rows[row].parent);
  std::vector<RowRange> slices;
  for (int first = 0, end; first < size; first = end) {
    for (end = lesser(size, first + most); earliest_parent[end] < end;) --end;
    require(end > first, "a tree is longer than a slice");
    slices.push_back({first, end - first});
  }
  return slices;
}

std::vector<Row> rows_of(std::span<const Row> rows, RowRange slice) {
  std::vector<Row> own(rows.begin() + slice.first, rows.begin() + slice.first + slice.count);
  for (Row& row : own) row.parent -= row.parent == kNoParent ? 0 : slice.first;
  return own;
}

}  // namespace

struct Model::PassSlice {
  Activations::Origin origin;
  std::vector<Row> rows;
  std::vector<const uint8_t*> embeddings, table_rows;
  Pass pass;
  Program program;
};

// Shorter slices borrow less, and what is lent has to be read again. But each of them crosses the link.
int Model::slice_rows_for(int rows) const {
  constexpr int kMostShortening = 4;
  const Limits& limits = layout_.limits;
  if (limits.slice_rows == 0 || rows <= limits.own_rows || !layout_.drops(kLongPass)) return 0;
  const int shortest = std::max({limits.slice_rows / kMostShortening, limits.own_rows, kMostPickedRows});
  const int slices = greater(1, int(lesser<double>(rows, mixture_->crossings_hidden_by(drive_rate_))));
  return std::clamp(ceil_div(rows, slices), shortest, limits.slice_rows);
}

std::vector<Model::PassSlice> Model::prepare_slices(const Pass& whole, std::span<const Row> rows,
                                                    const PageTables& page_tables) {
  chain_.clear();
  state_.gather(*executor_);
  std::vector<PassSlice> slices;
  Activations::Origin origin;
  // All at once, so that more of them share a request to the drive.
  const std::vector<const uint8_t*> embeddings = embedder_.find(rows);
  const std::vector<const uint8_t*> table_rows =
      table_ ? table_->start(whole, rows) : std::vector<const uint8_t*>();
  for (const RowRange range : cut_into_slices(rows, activations_.rows_at_once())) {
    std::vector<Row> own = rows_of(rows, range);
    Pass pass = build_pass(layout_, own, page_tables);
    state_.locate(pass, activations_.staging(), activations_.staged_pages());
    if (recurrent_ && slices.empty())
      recurrent_->begin(pass, parent_slots(own, false), own[0].ancestors.empty());
    if (recurrent_ && !slices.empty()) recurrent_->go_on(pass, parent_slots(own, false));
    activations_.start_at(origin);
    const auto part_of = [&](const std::vector<const uint8_t*>& all) {
      const size_t each = all.size() / rows.size();
      return std::vector(all.begin() + range.first * each, all.begin() + (range.first + range.count) * each);
    };
    const PassSlice& added = slices.emplace_back(PassSlice{
        origin, std::move(own), part_of(embeddings), part_of(table_rows), std::move(pass), bind_program(0)});
    origin = {origin.row + range.count, origin.logit_row + int(added.pass.logit_rows.size())};
  }
  return slices;
}

void Model::run_slice(PassSlice& slice, std::span<const Program::Step> steps, bool ends,
                      const std::function<void()>& meanwhile) {
  Pass& pass = slice.pass;
  pass.embeddings.clear();
  if (Program::has<Embedding, TableRows>(steps)) set_embeddings(pass, slice.rows, slice.embeddings);
  if (Program::has<TableRows>(steps))
    std::ranges::copy(slice.table_rows, std::back_inserter(pass.embeddings));
  activations_.start_at(slice.origin);
  mixture_->begin_slice({slice.origin.row, pass.size()});
  const SharedAttention attention(pass, sizes_.state, state_.pages(), nullptr, 0);
  const auto operations = [&] {
    run_steps(pass, attention, steps);
    ends ? end_steps(pass, slice.origin.logit_row) : finish_chain();
  };
  executor_->run(pass, false, operations, meanwhile);
  activations_.start_at({});
}

void Model::run_in_slices(Pass& whole, std::span<const Row> rows, const PageTables& page_tables,
                          const DrawSource& draws, ResidualMeter* meter,
                          const std::function<void()>& between_layers) {
  std::vector<PassSlice> slices = prepare_slices(whole, rows, page_tables);
  mixture_->begin_pass(whole, false);
  for (PassSlice& slice : slices) run_slice(slice, slice.program.embedding(), false, [] {});
  observe(meter);
  for (int index = 0; index < layout_.network.layers(); ++index) {
    for (PassSlice& slice : slices) run_slice(slice, slice.program.layer(index), false, [] {});
    observe(meter);
    between_layers();
  }
  for (PassSlice& slice : slices) {
    run_slice(slice, slice.program.head(), true, [&] {
      if (draws && &slice == &slices.back()) reader_.queue_draws(draws, whole.logit_rows);
    });
  }
}

}  // namespace ntx
