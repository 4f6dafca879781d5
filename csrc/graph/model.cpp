#include "graph/model.h"

#include <algorithm>
#include <cstdio>

namespace ntx {
namespace {

// How many layers a streamed pass may queue ahead of the device. Further ahead, the driver's queue would
// fill, and waiting there spins on a core that the CPU's share needs.
constexpr int kLayersAhead = 8;

size_t kv_cache_bytes(const Dimensions& dims) {
  return KvStore{dims}.bytes(dims.kv_pages - dims.spilled_pages);
}
size_t kv_spilled_bytes(const Dimensions& dims) { return KvStore{dims}.bytes(dims.spilled_pages); }

}  // namespace

Footprint Model::footprint(const Device& device, const Dimensions& dims, const MatrixLayout& embedding,
                           int helper_threads) {
  // A pass's description is held twice: as it was built, and where the device reads it.
  const size_t pass_bytes =
      2 * size_t(dims.max_rows) * (dims.head_size * sizeof(float) + kMaskWords * 4 + 64);
  const size_t helper_bytes = helper_threads > 0 ? CpuHelper::bytes(dims, helper_threads) : 0;
  return {kv_cache_bytes(dims), kv_spilled_bytes(dims),
          ActivationLayout(dims).end * sizeof(float) + device.scratch_bytes(dims),
          LogitReader::host_bytes(dims) + pass_bytes + helper_bytes +
              (dims.experts > 0 ? Mixture::host_bytes(dims) : 0) +
              Embedder::host_bytes(device, embedding, dims.max_rows)};
}

Model::Model(std::shared_ptr<Device> device, std::shared_ptr<Source> source, ModelLayout layout,
             const Progress& progress)
    : device_(std::move(device)),
      source_(std::move(source)),
      layout_(checked_layout(std::move(layout), *device_)),
      loader_(std::in_place, *device_, *source_, layout_.stream.slot_bytes),
      weights_(*device_, layout_, *loader_),
      embedder_(*device_, *source_, layout_, weights_),
      kv_cache_(device_->allocate(kv_cache_bytes(layout_.dims))),
      activations_(device_->allocate(ActivationLayout(layout_.dims).end * sizeof(float))),
      kv_spilled_(*device_, kv_spilled_bytes(layout_.dims)),
      kv_store_{layout_.dims, kv_cache_->data(), kv_spilled_.data()},
      executor_(device_->create_executor(layout_.dims)),
      reader_(*device_, *executor_, layout_.dims,
              activations_->as<float>() + ActivationLayout(layout_.dims).logits) {
  if (layout_.dims.experts > 0) {
    mixture_.emplace(*device_, *source_, layout_, weights_, activations_->as<float>(), *executor_, *loader_,
                     trace_);
  }
  loader_->run(progress);
  loader_.reset();
  if (layout_.helper_threads > 0) helper_.emplace(*device_, layout_.dims, layout_.helper_threads, trace_);
  if (mixture_) mixture_->start(helper_ ? &*helper_ : nullptr);
  select_program(0);
  reads_drive_ = layout_.matrices[layout_.embedding].rows_c() > 0 || (mixture_ && mixture_->reads_drive()) ||
                 std::ranges::any_of(program_->round, [](const Piece& piece) { return !piece.pinned; });
  if (program_->round.empty()) return;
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

void Model::select_program(float cpu_share) {
  if (program_ && cpu_share == cpu_share_ && in_step_) return;
  in_step_ = false;
  executor_->queue().synchronize();
  program_.emplace(layout_, weights_, activations_->as<float>(), kv_store_, cpu_share);
  cpu_share_ = cpu_share;
  if (helper_) helper_->reset();
  if (mixture_) mixture_->settle();
  if (streamer_) streamer_->start(program_->round);
  in_step_ = true;
}

void Model::project(const Pass& pass, const Projection& projection) {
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
  if (!projection.resident.empty()) multiply(projection.resident);
  for (Product product : projection.streamed) {
    product.weights = streamer_->acquire(executor_->queue());
    multiply({&product, 1});
    streamer_->release(executor_->queue());
  }
  if (!projection.shared.empty()) executor_->receive_outputs(mailbox, projection.shared);
}

void Model::attend(const Attention& attention, int layer) {
  trace_.time("compute", "attention", 0, &executor_->queue(), [&] {
    if (!kv_store_.plain()) executor_->stage_kv(kv_store_, layer, attention.keys);
    executor_->attend(attention);
    if (!kv_store_.plain()) executor_->save_kv(kv_store_, layer, attention.keys);
  });
}

void Model::embed() { executor_->embed(layout_.matrices[layout_.embedding].type, activations_->as<float>()); }

void Model::run_layer(const Pass& pass, int index) {
  const Program::Layer& layer = program_->layers[index];
  project(pass, layer.qkv);
  attend(layer.attention, index);
  project(pass, layer.attention_output);
  if (mixture_) return mixture_->run(index, pass.size());
  project(pass, layer.gate_up);
  project(pass, layer.down);
}

void Model::run_head(const Pass& pass) {
  if (!pass.logit_rows.empty()) {
    project(pass, program_->head);
    reader_.find_best();
    return;
  }
  // The streamer has fetched the head all the same.
  for (size_t i = 0; i < program_->head.streamed.size(); ++i) {
    streamer_->acquire(executor_->queue());
    streamer_->release(executor_->queue());
  }
}

void Model::run_program(const Pass& pass, ResidualMeter* meter, const std::function<void()>& between_layers) {
  embed();
  if (meter) meter->observe(executor_->queue());
  for (int index = 0; index < layout_.dims.layers; ++index) {
    run_layer(pass, index);
    if (meter) meter->observe(executor_->queue());
    if (streamer_) {
      Fence& fence = *layer_fences_[index % kLayersAhead];
      fence.wait_on_host();
      executor_->queue().signal(fence);
    }
    between_layers();
  }
  run_head(pass);
}

void Model::run_whole_pass(Pass pass, std::span<const Row> rows, float cpu_share, ResidualMeter* meter,
                           const std::function<void()>& between_layers) {
  require(
      cpu_share == 0 || (helper_ && cpu_share > 0 && cpu_share <= 1 && pass.size() <= CpuHelper::kMaxRows),
      "the CPU cannot take a share of this pass");
  reader_.accept({});
  select_program(cpu_share);
  in_step_ = false;
  pass.embeddings = embedder_.find(rows);
  executor_->run(pass, !streamer_ && !mixture_ && !meter && !trace_.on(),
                 [&] { run_program(pass, meter, between_layers); });
  if (reads_drive_) source_->check_unchanged();
  in_step_ = true;
  reader_.accept(std::move(pass.logit_rows));
}

std::vector<int> Model::forward(std::span<const Row> rows, const PageTables& page_tables,
                                std::span<const Draw> draws, float cpu_share,
                                const std::function<void()>& between_layers) {
  run_whole_pass(build_pass(layout_, rows, page_tables), rows, cpu_share, nullptr, between_layers);
  return reader_.draw(draws);
}

std::vector<double> Model::measure_layers(std::span<const Row> rows, const PageTables& page_tables,
                                          const std::function<void()>& between_layers) {
  ResidualMeter meter(activations_->as<float>(), int(rows.size()), layout_.dims.width);
  run_whole_pass(build_pass(layout_, rows, page_tables), rows, 0, &meter, between_layers);
  return meter.similarities();
}

void Model::forward_layers(std::span<const Row> rows, const PageTables& page_tables,
                           std::span<const int> layers) {
  Pass pass = build_pass(layout_, rows, page_tables);
  reader_.accept({});
  select_program(cpu_share_);
  require(!mixture_, "a mixture cannot run some of its layers alone");
  require(program_->head.is_resident(), "the head is not resident");
  for (const int index : layers) {
    require(index >= 0 && index < layout_.dims.layers && program_->layers[index].is_resident(),
            "a layer is not resident");
  }
  pass.embeddings = embedder_.find(rows);
  executor_->run(pass, false, [&] {
    embed();
    for (const int index : layers) run_layer(pass, index);
    run_head(pass);
  });
  reader_.accept(std::move(pass.logit_rows));
}

void Model::copy_kv(std::span<const std::pair<int, int>> moves) {
  const int slots = layout_.dims.kv_pages * kPageSize;
  std::vector<SlotMove> checked_moves;
  for (const auto& [from, to] : moves) {
    require(from >= 0 && from < slots && to >= 0 && to < slots, "a slot is outside the KV cache");
    if (from != to) checked_moves.push_back({from, to});
  }
  executor_->move_slots(kv_store_, checked_moves);
}

}  // namespace ntx
