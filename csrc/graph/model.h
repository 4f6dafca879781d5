#pragma once

#include "graph/cpu_helper.h"
#include "graph/embedder.h"
#include "graph/logit_reader.h"
#include "graph/mixture.h"
#include "graph/program.h"
#include "graph/residual_meter.h"

namespace ntx {

// What a model needs beside its weights and rings.
struct Footprint {
  size_t kv_cache = 0, kv_spilled = 0;
  size_t workspace = 0;  // on the device
  size_t host = 0;
};

// A loaded model and its forward pass, for any back end. One thread at a time may call it.
class Model {
 public:
  static Footprint footprint(const Device& device, const Dimensions& dims, const MatrixLayout& embedding,
                             int helper_threads);

  Model(std::shared_ptr<Device> device, std::shared_ptr<Source> source, ModelLayout layout,
        const Progress& progress);
  ~Model();

  // Returns a token for each draw. `cpu_share` is the part of tier B that the CPU computes in place; a change
  // of it drops what was fetched ahead. `between_layers` may throw to abandon the pass.
  std::vector<int> forward(std::span<const Row> rows, const PageTables& page_tables,
                           std::span<const Draw> draws, float cpu_share,
                           const std::function<void()>& between_layers);
  // A pass through some layers only. They and the head must be resident, so the streamer is not disturbed.
  void forward_layers(std::span<const Row> rows, const PageTables& page_tables, std::span<const int> layers);
  // A pass that returns ResidualMeter's similarities.
  std::vector<double> measure_layers(std::span<const Row> rows, const PageTables& page_tables,
                                     const std::function<void()>& between_layers);
  // The last pass's logits.
  LogitReader& reader() { return reader_; }
  void copy_kv(std::span<const std::pair<int, int>> moves);
  Trace& trace() { return trace_; }
  // Null for a dense model.
  const Mixture* mixture() const { return mixture_ ? &*mixture_ : nullptr; }

 private:
  void select_program(float cpu_share);
  void run_whole_pass(Pass pass, std::span<const Row> rows, float cpu_share, ResidualMeter* meter,
                      const std::function<void()>& between_layers);
  void run_program(const Pass& pass, ResidualMeter* meter, const std::function<void()>& between_layers);
  void embed();
  void run_layer(const Pass& pass, int index);
  void run_head(const Pass& pass);
  void project(const Pass& pass, const Projection& projection);
  void attend(const Attention& attention, int layer);

  std::shared_ptr<Device> device_;
  std::shared_ptr<Source> source_;
  const ModelLayout layout_;
  std::optional<Loader> loader_;  // while loading
  Weights weights_;
  Embedder embedder_;
  std::unique_ptr<Memory> kv_cache_, activations_;
  PinnedMemory kv_spilled_;
  const KvStore kv_store_;
  std::unique_ptr<Executor> executor_;
  LogitReader reader_;
  bool reads_drive_ = false;

  std::optional<Program> program_;
  float cpu_share_ = 0;
  bool in_step_ = false;  // a failed pass leaves the streamer and the helper in the middle of a round

  Trace trace_;
  std::optional<Streamer> streamer_;
  std::optional<Mixture> mixture_;
  std::optional<CpuHelper> helper_;
  std::vector<std::unique_ptr<Fence>> layer_fences_;
};

}  // namespace ntx
