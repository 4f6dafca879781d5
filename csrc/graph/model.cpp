#include "graph/model.h"

#include <algorithm>
#include <cstdio>

namespace ntx {
namespace {

// How many layers a streamed pass may queue ahead of the device. Further ahead, the driver's queue would
// fill, and waiting there spins on a core that the CPU's share needs.
constexpr int kLayersAhead = 8;

}  // namespace

Footprint Model::footprint(const Device& device, const Network& network, const Limits& limits,
                           const MatrixLayout& embedding, size_t table_row_bytes) {
  const Sizes sizes(network, limits, device);
  const Demands& demands = sizes.demands;
  // A pass's description is held as it was built, in its slices if it has any, and where the device reads it.
  const size_t row_bytes =
      demands.rotations * sizeof(Rotation) + kMaskWords * 4 + 32 * (1 + demands.groups.size());
  const size_t table_bytes = size_t(lesser(kMaxSequences, demands.max_rows)) *
                             ceil_div(limits.context, kPageSize) * sizeof(PageAddress) *
                             demands.groups.size();
  const LookUp* look_up = network.first<LookUp>();
  const size_t ngram_bytes = look_up ? NgramTable::host_bytes(*look_up, table_row_bytes, limits) : 0;
  return {sizes.state.device_bytes(),
          sizes.state.spilled_bytes(),
          sizes.own.end + Mixture::device_bytes(network, limits) + device.scratch_bytes(demands) +
              LogitReader::device_bytes(device, demands),
          LogitReader::host_bytes(device, demands) + (2 * limits.max_rows + limits.slice_rows) * row_bytes +
              (device.is_host() ? 0 : table_bytes) +
              (limits.helper_threads > 0
                   ? CpuHelper::bytes(demands, limits.helper_threads, Mixture::most_cpu_rows(limits))
                   : 0) +
              Mixture::host_bytes(network, limits) +
              Embedder::host_bytes(device, embedding, limits.max_rows) + sizes.state.host_bytes() -
              sizes.state.has_ram * sizes.state.spilled_bytes() + ngram_bytes,
          sizes.recurrent.device_bytes(),
          sizes.recurrent.host_bytes(),
          sizes.longest.end - sizes.own.end,
          sizes.state.window_host_bytes(),
          sizes.state.spilled_frame_bytes()};
}

Model::Model(std::shared_ptr<Device> device, std::shared_ptr<Source> source, ModelLayout layout,
             const Progress& progress)
    : device_(std::move(device)),
      source_(std::move(source)),
      layout_(checked_layout(std::move(layout), *device_)),
      sizes_(layout_.network, layout_.limits, *device_),
      loader_(std::in_place, *device_, *source_, layout_.stream.slot_bytes),
      loans_{Loans(*device_, *loader_, layout_.loan_sizes(kContext),
                   layout_.drops(kContext) ? Loans::Terms::kDrop : Loans::Terms::kTrade,
                   sizes_.state.host_bytes()),
             Loans(*device_, *loader_, layout_.loan_sizes(kLongPass),
                   layout_.drops(kLongPass) ? Loans::Terms::kDrop : Loans::Terms::kMirror, sizes_.own.end),
             Loans(*device_, *loader_, layout_.loan_sizes(kRecurrent), Loans::Terms::kTrade,
                   Loans::room_for(layout_.loan_sizes(kRecurrent))),
             Loans(*device_, *loader_, layout_.loan_sizes(kWindow), Loans::Terms::kTrade,
                   sizes_.state.window_host_bytes())},
      weights_(*device_, layout_, loans_, *loader_),
      embedder_(*device_, *source_, layout_, weights_),
      state_(*device_, loans_, sizes_.state),
      activations_(loans_[kLongPass].own(), layout_.network, sizes_),
      executor_(device_->create_executor(sizes_.demands)),
      reader_(*device_, *executor_, sizes_.demands) {
  loans_[kLongPass].needed_for(sizes_.longest.end);  // which throws now, not at the first long prompt
  executor_->set_patience(layout_.stream.timeout);
  if (!layout_.network.tracks.empty())
    recurrent_.emplace(*device_, sizes_.recurrent, layout_.limits.kv_pages, loans_[kRecurrent]);
  const LookUp* look_up = layout_.network.first<LookUp>();
  if (look_up) table_.emplace(*device_, *source_, layout_, *look_up, weights_);
  if (!layout_.network.routed.empty())
    mixture_.emplace(*device_, *source_, layout_, weights_, activations_, loans_, *executor_, *loader_,
                     trace_);
  drive_rate_ = loader_->run(progress);
  loader_.reset();
  loans_[kLongPass].finish_loading(executor_->queue());
  if (const int threads = layout_.limits.helper_threads)
    helper_.emplace(*device_, sizes_.demands, threads, Mixture::most_cpu_rows(layout_.limits), trace_);
  if (mixture_) mixture_->start(*device_, helper_ ? &*helper_ : nullptr);
  select_program(0, 0, 1);
  reads_drive_ = layout_.drops(kContext) || layout_.matrices[layout_.embed().matrix].rows_c() > 0 ||
                 (look_up && layout_.matrices[look_up->matrix].rows_c() > 0) ||
                 (mixture_ && mixture_->reads_drive()) ||
                 std::ranges::any_of(program_->round, [](const Piece& piece) { return !piece.pinned; });
  const bool lends = std::ranges::any_of(loans_, &Loans::count);
  if (program_->round.empty() && (!lends || layout_.stream.copy_slots + layout_.stream.read_slots == 0))
    return;
  streamer_.emplace(*device_, *source_, layout_.stream, trace_);
  streamer_->start(program_->round);
  for (int i = 0; i < kLayersAhead; ++i) layer_fences_.push_back(device_->create_fence());
}

Model::~Model() {
  try {
    executor_->queue().synchronize();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ntx: %s\n", error.what());
  }
}

// A long pass streams so much that its loans cost it little, so they are returned for the next short one.
void Model::select_program(float cpu_share, int context_loans, int rows, int slice_rows) {
  const int room = lesser(round_up(rows, sizes_.own.rows), sizes_.longest.rows);
  const int at_once = lesser(room, slice_rows > 0 ? slice_rows : layout_.limits.rows_at_once());
  const bool stages = sizes_.own.stages || state_.pages().overflows(context_loans);
  if (program_ && cpu_share == cpu_share_ && context_loans == loans_[kContext].lent() &&
      state_loans_ == loans_out(kRecurrent) && window_loans_ == loans_out(kWindow) &&
      room == activations_.rows() && at_once == activations_.rows_at_once() &&
      stages == activations_.stages() && in_step_)
    return;
  in_step_ = false;
  executor_->queue().synchronize();
  if (helper_) helper_->reset();
  if (mixture_) mixture_->settle();
  BufferPlaces places(layout_.network, layout_.limits, sizes_.state, sizes_.demands, *device_, room, at_once,
                      stages);
  lend(kContext, context_loans);
  lend(kRecurrent, state_loans_);
  lend(kWindow, window_loans_);
  lend(kLongPass, loans_[kLongPass].needed_for(places.end));
  activations_.move_to(std::move(places));
  executor_->set_pass_scratch(activations_.scratch());
  reader_.expect(activations_.buffer(layout_.network.logits));
  program_ = bind_program(cpu_share);
  cpu_share_ = cpu_share;
  if (streamer_) streamer_->start(program_->round);
  in_step_ = true;
}

Program Model::bind_program(float cpu_share) const {
  return {layout_, sizes_, weights_, activations_, recurrent_ ? recurrent_->journal() : nullptr, cpu_share};
}

void Model::set_embeddings(Pass& pass, std::span<const Row> rows, std::span<const uint8_t* const> of_tokens) {
  pass.embeddings.assign(of_tokens.begin(), of_tokens.end());
  layout_.network.for_each<Position>([&](const Position& op) {
    const size_t width = layout_.network.width(op.out), count = layout_.vectors[op.vector].size() / width;
    for (const Row& row : rows) {
      const float* found = weights_.vector(op.vector) + row.position / op.stride % count * width;
      pass.embeddings.push_back(reinterpret_cast<const uint8_t*>(found));
    }
  });
}

SharedAttention Model::locate(Pass& pass, std::span<const Row> rows, float kv_share) {
  require(pass.size() <= layout_.limits.rows_at_once(), "only a pass through all layers is taken in slices");
  chain_.clear();  // of an abandoned pass
  state_.gather(*executor_);
  state_.locate(pass, activations_.staging(), activations_.staged_pages());
  set_embeddings(pass, rows, embedder_.find(rows));
  if (table_ && !pass.drafts)
    std::ranges::copy(table_->start(pass, rows), std::back_inserter(pass.embeddings));
  if (recurrent_) {
    const bool begins_tree = rows[0].ancestors.empty();
    recurrent_->begin(pass, parent_slots(rows, pass.drafts), begins_tree);
  }
  return {pass, sizes_.state, state_.pages(), helper_ ? &*helper_ : nullptr, kv_share};
}

void Model::project(const Pass& pass, const Projection& projection) {
  if (pass.input_rows(projection.input.logit_rows_only) == 0) {
    // The streamer has fetched its weights all the same.
    for (size_t i = 0; i < projection.streamed.size(); ++i) {
      streamer_->acquire(executor_->queue());
      streamer_->release(executor_->queue());
    }
    return;
  }
  const auto multiply = [&](std::span<const Product> products) {
    const size_t bytes = trace_.on() ? weight_bytes(products, projection.input.width) : 0;
    trace_.time("compute", projection.name, bytes, &executor_->queue(),
                [&] { executor_->multiply(products); });
  };
  executor_->set_input(projection.input);
  Mailbox mailbox;
  if (!projection.shared.empty()) {
    Input on_host = projection.input;
    on_host.norm = projection.host_norm;
    mailbox = helper_->submit(on_host, pass.input_rows(on_host.logit_rows_only), projection.shared);
    executor_->send_input(mailbox);
  }
  if (pass.drafts && projection.input.logit_rows_only) {
    std::vector<Product> first = projection.resident;
    for (Product& product : first) product.rows = lesser(product.rows, pass.vocabulary - product.first_row);
    std::erase_if(first, [](const Product& product) { return product.rows <= 0; });
    multiply(first);
  } else if (!projection.resident.empty()) {
    multiply(projection.resident);
  }
  for (Product product : projection.streamed) {
    product.weights = streamer_->acquire(executor_->queue());
    multiply({&product, 1});
    streamer_->release(executor_->queue());
  }
  if (!projection.shared.empty()) executor_->receive_outputs(mailbox, projection.shared);
}

bool Model::begin_steps(Pass& pass, const SharedAttention& attention, std::span<const Program::Step> steps) {
  const bool needs_no_host = !mixture_ || mixture_->begin_pass(pass, !attention.uses_cpu());
  if (attention.uses_cpu()) return false;
  if (Program::is_resident(steps)) return !trace_.on();
  if (!needs_no_host || Program::streams(steps) || trace_.on() || pass.size() > kMostPickedRows) return false;
  // A few rows come sooner than launches could hide them.
  if (table_) table_->await();
  return true;
}

void Model::execute(Pass& pass, const SharedAttention& attention, std::span<const Program::Step> steps,
                    bool may_repeat, const std::function<void()>& operations, const DrawSource& draws) {
  try {
    const bool repeatable = begin_steps(pass, attention, steps) && may_repeat;
    executor_->run(pass, repeatable, operations, [&] {
      if (mixture_) mixture_->fetch_routes();
      if (draws) reader_.queue_draws(draws, pass.logit_rows);
      if (pass.drafts) reader_.list_ahead(pass.logit_rows.size());
      if (mixture_) mixture_->follow_pass();
    });
  } catch (...) {
    if (pass.serves_misses && helper_) {
      // Its job would spin until the next pass, for layers that never come.
      executor_->queue().synchronize();
      helper_->reset();
      mixture_->check_reads();  // a stalled drive is why the device lost patience
    }
    throw;
  }
  if (mixture_) mixture_->end_pass();
}

void Model::finish_chain() {
  if (chain_.links().empty()) return;
  trace_.time("compute", "rows", 0, &executor_->queue(), [&] { executor_->compute_rows(chain_.links()); });
  chain_.clear();
}

void Model::end_steps(const Pass& pass, int first_logit_row) {
  finish_chain();
  if (!pass.logit_rows.empty()) reader_.find_best(first_logit_row);
}

void Model::run_steps(const Pass& pass, const SharedAttention& attention,
                      std::span<const Program::Step> steps) {
  const auto embed = [&](RowRange rows, const Embedding& step) {
    executor_->embed(rows, step.type, step.width, step.scale, step.out);
  };
  const auto timed = [&](const char* name, const auto& work) {
    trace_.time("compute", name, 0, &executor_->queue(), work);
  };
  const Overloaded run{
      [&](const Embedding& step) { embed({step.part * pass.size(), pass.size()}, step); },
      [&](const TableRows& step) {
        trace_.time("drive", "table", 0, nullptr, [&] { table_->await(); });
        embed({pass.size(), pass.size() * step.heads}, step.embedding);
      },
      [&](const RowWork& step) { chain_.add(step); },
      [&](const Indexing& step) { timed("indexer", [&] { executor_->select_blocks(step); }); },
      [&](const Pooling& step) { timed("pooling", [&] { executor_->pool_blocks(step); }); },
      [&](const Choosing& step) { timed("indexer", [&] { executor_->choose_entries(step); }); },
      [&](const Convolution& step) { timed("convolution", [&] { executor_->convolve(step); }); },
      [&](const DeltaRule& step) { timed("delta rule", [&] { executor_->apply_delta_rule(step); }); },
      [&](const Keeping& step) { timed("keep", [&] { executor_->keep(step); }); },
      [&](const Projection& step) { project(pass, step); },
      [&](const AttentionStep& step) {
        timed("attention", [&] { attention.run(*executor_, step, activations_.log_totals()); });
      },
      [&](Route step) { mixture_->route(step.layer); },
      [&](Experts) { mixture_->run_experts(); },
      [&](Combine) { mixture_->combine(); }};
  for (const Program::Step& step : steps) {
    const RowWork* work = std::get_if<RowWork>(&step);
    if (!work || !chain_.can_take(*work, pass.size())) finish_chain();
    std::visit(run, step);
  }
}

void Model::run_whole_pass(std::span<const Row> rows, const PageTables& page_tables, const DrawSource& draws,
                           CpuShares shares, ResidualMeter* meter,
                           const std::function<void()>& between_layers) {
  Pass pass = build_pass(layout_, rows, page_tables);
  // The helper does one thing at a time, and experts are under way across other operations.
  require(shares.weights == 0 || (helper_ && layout_.experts.rates.empty() && shares.weights > 0 &&
                                  shares.weights <= 1 && pass.size() <= CpuHelper::kMaxRows),
          "the CPU cannot take a share of this pass");
  require(shares.kv >= 0 && shares.kv <= 1, "a share is between 0 and 1");
  reader_.forget();
  if (recurrent_) state_loans_ = loans_for(kRecurrent, recurrent_->loans_wanted(pass));
  select_program(shares.weights, note_use(pass, true), pass.size(), slice_rows_for(pass.size()));
  if (pass.size() <= activations_.rows_at_once()) {
    run_at_once(pass, rows, draws, shares.kv, meter, between_layers);
  } else {
    in_step_ = false;
    run_in_slices(pass, rows, page_tables, draws, meter, between_layers);
  }
  if (reads_drive_) source_->check_unchanged();
  if (recurrent_) recurrent_->finish();
  in_step_ = true;
  reader_.accept(std::move(pass));
}

void Model::observe(ResidualMeter* meter) {
  if (meter) finish_chain(), meter->observe(executor_->queue(), activations_.buffer(layout_.network.stream));
}

void Model::run_at_once(Pass& pass, std::span<const Row> rows, const DrawSource& draws, float kv_share,
                        ResidualMeter* meter, const std::function<void()>& between_layers) {
  const SharedAttention attention = locate(pass, rows, kv_share);
  in_step_ = false;
  const bool streams = !program_->round.empty();
  const auto operations = [&] {
    run_steps(pass, attention, program_->embedding());
    observe(meter);
    for (int index = 0; index < layout_.network.layers(); ++index) {
      run_steps(pass, attention, program_->layer(index));
      observe(meter);
      if (streams) {
        Fence& fence = *layer_fences_[index % kLayersAhead];
        fence.wait_on_host();
        executor_->queue().signal(fence);
      }
      between_layers();
    }
    run_steps(pass, attention, program_->head());
    end_steps(pass);
  };
  execute(pass, attention, program_->model(), !meter, operations, draws);
}

std::vector<int> Model::forward(std::span<const Row> rows, const PageTables& page_tables,
                                const DrawSource& draws, CpuShares shares,
                                const std::function<void()>& between_layers) {
  run_whole_pass(rows, page_tables, draws, shares, nullptr, between_layers);
  return reader_.drawn();
}

std::vector<double> Model::measure_layers(std::span<const Row> rows, const PageTables& page_tables,
                                          const std::function<void()>& between_layers) {
  ResidualMeter meter(int(rows.size()), layout_.network.width(layout_.network.stream));
  run_whole_pass(rows, page_tables, {}, {}, &meter, between_layers);
  return meter.similarities();
}

void Model::forward_layers(std::span<const Row> rows, const PageTables& page_tables,
                           std::span<const int> layers) {
  Pass pass = build_pass(layout_, rows, page_tables);
  reader_.forget();
  select_program(cpu_share_, note_use(pass, false), pass.size());
  require(!mixture_ && !recurrent_, "a mixture or a recurrent model cannot run some of its layers alone");
  require(Program::is_resident(program_->head()), "the head is not resident");
  for (const int index : layers) {
    require(index >= 0 && index < layout_.network.layers() && Program::is_resident(program_->layer(index)),
            "a layer is not resident");
  }
  const SharedAttention attention = locate(pass, rows, 0);
  const auto operations = [&] {
    run_steps(pass, attention, program_->embedding());
    for (const int index : layers) run_steps(pass, attention, program_->layer(index));
    run_steps(pass, attention, program_->head());
    end_steps(pass);
  };
  executor_->run(pass, false, operations, [] {});
  reader_.accept(std::move(pass));
}

void Model::forward_draft(std::span<const Row> rows, const PageTables& page_tables, int vocabulary) {
  Pass pass = build_pass(layout_, rows, page_tables);
  require(vocabulary >= 0, "a vocabulary cannot be negative");
  if (vocabulary > 0) pass.vocabulary = lesser(pass.vocabulary, vocabulary);
  pass.drafts = true;
  reader_.forget();
  select_program(cpu_share_, note_use(pass, false), pass.size());
  require(!program_->draft().empty() && !Program::streams(program_->draft()), "no drafting head is resident");
  const SharedAttention attention = locate(pass, rows, 0);
  in_step_ = false;
  const auto operations = [&] {
    run_steps(pass, attention, program_->draft());
    end_steps(pass);
  };
  execute(pass, attention, program_->draft(), true, operations, {});
  in_step_ = true;
  reader_.accept(std::move(pass));
}

void Model::give_memory(int page) {
  require(page >= 0 && page < sizes_.state.pages, "a page or a slot is outside the KV cache");
  if (state_.pages().has_memory(page)) return;
  select_program(cpu_share_, greater(loans_out(kContext), state_.pages().note_use(page)), activations_.rows(),
                 activations_.rows_at_once());
  state_.pages().bring(*executor_, {{page}});
}

void Model::copy_kv(std::span<const std::pair<int, int>> moves) {
  for (const auto& [from, to] : moves) give_memory(from / kPageSize), give_memory(to / kPageSize);
  state_.copy(*executor_, moves);
  if (table_) table_->copy(moves);
}

RecurrentStore& Model::recurrent() {
  require(recurrent_.has_value(), "the model has no recurrent state");
  return *recurrent_;
}

void Model::accept(std::span<const std::pair<int, int>> accepted) {
  if (accepted.empty()) return;
  Pass replay;
  replay.recurrence = recurrent().begin_replay(accepted);
  const auto operations = [&] {
    for (const Program::Step& step : program_->model()) {
      if (const auto* rule = std::get_if<DeltaRule>(&step)) executor_->apply_delta_rule(*rule);
      if (const auto* keeping = std::get_if<Keeping>(&step)) executor_->keep(*keeping);
    }
  };
  executor_->run(replay, true, operations, [] {});
  recurrent_->finish();
}

std::vector<float> Model::stream(RowRange rows) {
  require(rows.first >= 0 && rows.count > 0 && rows.count <= activations_.rows() - rows.first,
          "no pass has such rows");
  const size_t width = layout_.network.width(layout_.network.stream);
  std::vector<float> values(rows.count * width);
  executor_->queue().copy(values.data(), activations_.buffer(layout_.network.stream) + rows.first * width,
                          values.size() * sizeof(float));
  executor_->queue().synchronize();
  return values;
}

std::vector<uint32_t> Model::chosen_blocks(int row) {
  const Choose* choose = layout_.network.first<Choose>();
  require((choose || sizes_.demands.index_heads > 0) && row >= 0 &&
              row < lesser(activations_.rows(), sizes_.demands.max_rows),
          "no indexer has such a row");
  const BlockChoice selection = activations_.selection();
  std::vector<uint32_t> bits(selection.row_words);
  if (choose) {
    std::vector<int> list(layout_.network.width(choose->out));
    executor_->queue().copy(list.data(), activations_.buffer(choose->out) + row * list.size(),
                            list.size() * sizeof(int));
    executor_->queue().synchronize();
    for (const int entry : list) {
      if (entry != kNoEntry) bits.at(entry / 32) |= 1u << entry % 32;
    }
    return bits;
  }
  executor_->queue().copy(bits.data(), selection.of(row), bits.size() * sizeof(uint32_t));
  executor_->queue().synchronize();
  return bits;
}

}  // namespace ntx
