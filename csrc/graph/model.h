#pragma once

#include "graph/embedder.h"
#include "graph/logit_reader.h"
#include "graph/mixture.h"
#include "graph/ngram_table.h"
#include "graph/residual_meter.h"
#include "graph/row_chain.h"
#include "graph/shared_attention.h"

namespace ntx {

// What a model needs beside its weights and rings.
struct Footprint {
  size_t kv_cache = 0, kv_spilled = 0;
  size_t workspace = 0;  // on the device
  size_t host = 0;
  size_t recurrent = 0, recurrent_host = 0;
  size_t borrowed = 0;  // by the longest pass, beyond the workspace
  size_t window_spilled = 0, window_frame = 0;
};

// The parts of what lies in RAM that the CPU computes in place.
struct CpuShares {
  float weights = 0;  // a change of it drops what was fetched ahead
  float kv = 0;
};

// Where some of a prefix's state lies: a page, a recurrent state, or a frame in a window group's arena.
struct StatePlace {
  static constexpr int kPages = -1, kStates = -2;

  int store;  // one of those, or a group
  int index;
};

struct StatePiece {
  StatePlace place;
  size_t offset, bytes;
};

// A loaded model and its forward pass, for any back end. One thread at a time may call it.
class Model {
 public:
  static Footprint footprint(const Device& device, const Network& network, const Limits& limits,
                             const MatrixLayout& embedding, size_t table_row_bytes);

  Model(std::shared_ptr<Device> device, std::shared_ptr<Source> source, ModelLayout layout,
        const Progress& progress);
  ~Model();

  // Returns a token for each draw. `between_layers` may throw to abandon the pass.
  std::vector<int> forward(std::span<const Row> rows, const PageTables& page_tables, const DrawSource& draws,
                           CpuShares shares, const std::function<void()>& between_layers);
  // A pass through some layers only. They and the head must be resident, so the streamer is not disturbed.
  void forward_layers(std::span<const Row> rows, const PageTables& page_tables, std::span<const int> layers);
  // A pass through the model's own drafting head, whose dense weights must be resident. Every row is a guess.
  // With a `vocabulary`, only so many of the first tokens get logits.
  void forward_draft(std::span<const Row> rows, const PageTables& page_tables, int vocabulary);
  // A pass that returns ResidualMeter's similarities.
  std::vector<double> measure_layers(std::span<const Row> rows, const PageTables& page_tables,
                                     const std::function<void()>& between_layers);
  // The last pass's logits.
  LogitReader& reader() { return reader_; }
  // What the last pass left in some rows of the residual stream.
  std::vector<float> stream(RowRange rows);
  void copy_kv(std::span<const std::pair<int, int>> moves);
  // What it holds is no longer needed.
  void empty_page(int page) { state_.pages().empty(page); }
  std::span<int> window_frames(int group) { return state_.frames(group); }
  RecurrentStore& recurrent();
  void copy_state(int from, int to) { recurrent().copy(executor_->queue(), from, to); }
  // Lets states take in guesses of the last tree, given as (state, the last slot that is accepted).
  void accept(std::span<const std::pair<int, int>> accepted);
  // These copy some of a place's bytes to or from RAM, and wait for that.
  size_t bytes_in(int store) {
    return store == StatePlace::kPages ? sizes_.state.frame_bytes() : bytes_at({store, 0}).size();
  }
  void save(StatePlace place, size_t offset, std::span<uint8_t> to);
  void restore(StatePlace place, size_t offset, std::span<const uint8_t> from);
  // The same bytes for a drive to fill, until the next pass. Each is empty unless it is whole blocks of RAM.
  std::vector<std::span<uint8_t>> blocks_in_ram(std::span<const StatePiece> pieces);
  // Once all its bytes are restored: the prefix's length, and the tokens of its last page.
  void stand_for(StatePlace place, int length, std::span<const int> tokens);
  // What the last indexer chose for a row of the last pass: see BlockChoice.
  std::vector<uint32_t> chosen_blocks(int row);
  int loans_out(Borrower borrower) const { return loans_[borrower].lent(); }
  Trace& trace() { return trace_; }
  // Null for a dense model.
  const Mixture* mixture() const { return mixture_ ? &*mixture_ : nullptr; }

 private:
  struct PassSlice;

  std::span<uint8_t> bytes_at(StatePlace place);
  uint8_t* address_within(StatePlace place, size_t offset, size_t bytes);
  bool is_in_ram(StatePlace place);
  void copy_now(StatePlace place, uint8_t* to, const uint8_t* from, size_t bytes);
  int loans_for(Borrower borrower, int needed);
  // Settles the window's loans for a pass, and returns the context's. Only a whole pass gives any back.
  int note_use(const Pass& pass, bool is_whole);
  void lend(Borrower borrower, int loans);
  void read_dropped_matrices(Borrower borrower, int first_loan);
  // Before a page is read or written outside a pass.
  void give_memory(int page);
  // For a pass of so many rows, once the context has so many loans. Without `slice_rows`, slices are the
  // longest.
  void select_program(float cpu_share, int context_loans, int rows, int slice_rows = 0);
  int slice_rows_for(int rows) const;
  Program bind_program(float cpu_share) const;
  void set_embeddings(Pass& pass, std::span<const Row> rows, std::span<const uint8_t* const> of_tokens);
  // The pass's pages must have been noted.
  SharedAttention locate(Pass& pass, std::span<const Row> rows, float kv_share);
  void run_whole_pass(std::span<const Row> rows, const PageTables& page_tables, const DrawSource& draws,
                      CpuShares shares, ResidualMeter* meter, const std::function<void()>& between_layers);
  void run_at_once(Pass& pass, std::span<const Row> rows, const DrawSource& draws, float kv_share,
                   ResidualMeter* meter, const std::function<void()>& between_layers);
  void run_in_slices(Pass& whole, std::span<const Row> rows, const PageTables& page_tables,
                     const DrawSource& draws, ResidualMeter* meter,
                     const std::function<void()>& between_layers);
  std::vector<PassSlice> prepare_slices(const Pass& whole, std::span<const Row> rows,
                                        const PageTables& page_tables);
  // With `ends`, the steps are the head's.
  void run_slice(PassSlice& slice, std::span<const Program::Step> steps, bool ends,
                 const std::function<void()>& meanwhile);
  // `meter` may be null.
  void observe(ResidualMeter* meter);
  // Returns whether the pass can be replayed from a recording.
  bool begin_steps(Pass& pass, const SharedAttention& attention, std::span<const Program::Step> steps);
  void execute(Pass& pass, const SharedAttention& attention, std::span<const Program::Step> steps,
               bool may_repeat, const std::function<void()>& operations, const DrawSource& draws);
  void finish_chain();
  void end_steps(const Pass& pass, int first_logit_row = 0);
  // The last formulas are held back until finish_chain(), since the next layer's first may join them.
  void run_steps(const Pass& pass, const SharedAttention& attention, std::span<const Program::Step> steps);
  void project(const Pass& pass, const Projection& projection);

  std::shared_ptr<Device> device_;
  std::shared_ptr<Source> source_;
  const ModelLayout layout_;
  const Sizes sizes_;
  std::optional<Loader> loader_;  // while loading
  LoansByBorrower loans_;
  Weights weights_;
  Embedder embedder_;
  StateStore state_;
  std::optional<RecurrentStore> recurrent_;
  std::optional<NgramTable> table_;
  Activations activations_;
  std::unique_ptr<Executor> executor_;
  LogitReader reader_;
  bool reads_drive_ = false;
  double drive_rate_ = 0;  // in bytes a second, while loading

  std::optional<Program> program_;
  RowChain chain_;
  float cpu_share_ = 0;
  bool in_step_ = false;  // a failed pass leaves the streamer and the helper in the middle of a round
  std::array<LoanHabit, kBorrowers> habits_;
  int state_loans_ = 0, window_loans_ = 0;  // that the next program has

  Trace trace_;
  std::optional<Streamer> streamer_;
  std::optional<Mixture> mixture_;
  std::optional<CpuHelper> helper_;
  std::vector<std::unique_ptr<Fence>> layer_fences_;
};

}  // namespace ntx
