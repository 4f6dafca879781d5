#pragma once

#include "experts/cache.h"
#include "experts/division.h"
#include "experts/landing.h"
#include "experts/routes.h"
#include "graph/misses.h"
#include "graph/program.h"

namespace ntx {

// Runs the routed layers.
//
// The calling thread waits for the router's choice, and then sets the drive, the CPU, the link and the device
// to work. It queues the next layer's attention while they do it. But see mixture_picked.cpp.
class Mixture {
 public:
  static size_t device_bytes(const Network& network, const Limits& limits);
  static size_t host_bytes(const Network& network, const Limits& limits);
  // Of an expert that the CPU takes.
  static int most_cpu_rows(const Limits& limits);
  Mixture(Device& device, Source& source, const ModelLayout& layout, const Weights& weights,
          const Activations& activations, const LoansByBorrower& loans, Executor& executor, Loader& loader,
          Trace& trace);
  ~Mixture();

  // `helper` may be null. It must be idle before this is destroyed.
  void start(Device& device, CpuHelper* helper);
  // Returns whether the layers' steps only queue work that is the same for every pass of its kind and rows.
  // Without `has_helper`, other work of the pass needs the CPU's threads between the layers.
  bool begin_pass(Pass& pass, bool has_helper);
  // In a pass that takes each layer in slices: the rows that the next steps are for.
  void begin_slice(RowRange rows) { first_row_ = rows.first, rows_ = rows.count; }
  // Once a pass is queued; when the calling thread has nothing else to do; and once the pass has ended.
  void fetch_routes();
  void follow_pass();
  void end_pass();
  // A layer's three steps. The first does not wait, and only the last changes the layer's input.
  void route(int layer);
  void run_experts();
  void combine();
  // After an abandoned pass.
  void settle();
  // After a failed pass, once its helper is idle: throws if the drive was the cause.
  void check_reads();

  // Once settled, and just before the Loans move.
  void lend(Borrower borrower, int loans) { cache_.lend(executor_, borrower, loans); }

  bool reads_drive() const { return cache_.reads_drive(); }
  // How often all experts can cross the link in half the time that a drive of this rate needs to bring its
  // own. It is 0 without measured rates, so that the bits then do not depend on them.
  double crossings_hidden_by(double drive_rate) const;
  const ExpertUsage& usage() const { return usage_; }
  ExpertCounts counts() const;
  // Of the last pass: [layer][row][choice].
  const std::vector<int>& routes() const { return all_routes_; }

 private:
  // Up to here a layer's input comes with its picks, in case the CPU needs it.
  static constexpr int kMostPostedRows = 256;
  // The CPU has room for the places of so many rows.
  static int cpu_room(const Limits& limits) { return greater(kMostPostedRows, limits.shared_rows / 8); }

  // Offsets in floats into the pinned memory, and up to `values` also into the device's. What the CPU
  // computes on mirrors the device's places.
  struct Offsets {
    static constexpr size_t flag = 0;
    size_t end = 64, logits, picks, table, values, outputs[kExpertParts];

    Offsets(const Network& network, const Limits& limits);
  };
  struct Use {
    int expert;
    RowRange places;
  };
  // Experts whose weights reach the device together.
  struct Wave {
    std::vector<ExpertJob> jobs;
    std::vector<int> experts;
    int half = -1;  // of the transit area
    Link::Ticket copied = 0;
  };

  const RoutedLayer& routed(int ahead = 0) const { return layout_.network.routed[layer_ + ahead]; }
  int routed_count() const { return int(sets_.size()); }
  int first_expert(int ahead = 0) const { return sets_[layer_ + ahead] * experts_.experts; }
  RowWork scoring(const RoutedLayer& layer, float* logits) const;
  bool is_sliced() const { return rows_ < pass_rows_; }
  bool repeats_layer() const { return first_row_ + rows_ < pass_rows_; }
  bool shares() const;
  bool posts_input() const { return rows_ <= kMostPostedRows; }
  // Only then does the CPU take half of an expert, whose other half needs the transit area.
  bool splits() const { return shares() && rows_ <= CpuHelper::kMaxRows; }
  Pick* picks(const Memory& memory) const {
    return reinterpret_cast<Pick*>(memory.as<float>() + at_.picks) +
           (picked_ ? layer_ * pick_stride(rows_, experts_.active) : 0);
  }
  ListedExpert* listed() const {
    return reinterpret_cast<ListedExpert*>(device_memory_->as<float>() + at_.values);
  }
  MissWork miss_work() const { return misses_->work(layer_, picks(*device_memory_)); }
  void prepare_picking(Device& device);
  ListedExpert listing(int expert);
  void list_moved_experts();
  void run_picked();
  void review_picks();
  void trade_experts();
  void note_routes();
  bool sweeps() const;
  // Those in a tier, the likeliest first, and how many of them the pass is all but sure to need.
  std::pair<std::vector<int>, size_t> of_layer(int ahead, ExpertTier tier) const;
  int layers_to_predict() const;
  void read_next_layer();
  void send_early();
  std::vector<int> take_early(std::vector<int>& in_ram) const;
  void deal_early(std::span<const int> taken);
  bool lands(int expert);
  void start_landing();
  void run_landed();
  Wave deal_out();
  ExpertWork work(bool on_cpu) const;
  ExpertJob job(const Use& use, const uint8_t* slot, bool on_cpu) const;
  size_t input_bytes() const;
  CpuTerms cpu_terms(std::span<const int> counts) const;
  // How many of the first the link would get, if the rows chose as they are expected to.
  size_t left_to_link(std::span<const int> likeliest) const;
  void fetch_input();
  Flag start_cpu();
  void start_reads();
  Wave next_wave(std::deque<Use>& uses, ExpertPart first_part);
  void compute(const Wave& wave, ExpertPart first_part);
  // Returns the downs of the split experts, which are on their way.
  Wave run_waves(const Wave& hits, Flag cpu_done);
  void finish_cpu();
  void promote();
  int places_in_half(size_t bytes) const { return int(layout_.experts.transit_bytes / 2 / bytes); }

  const ModelLayout& layout_;
  const ExpertLayout experts_;
  const std::vector<int> sets_;  // for each routed layer, its place among those of `experts_`
  const Weights& weights_;
  Executor& executor_;
  DeviceRouting* const routing_;
  Trace& trace_;
  const Activations& activations_;
  const Offsets at_;
  PinnedMemory host_;
  std::unique_ptr<Memory> device_memory_, transit_;
  std::unique_ptr<Fence> drained_[2];
  std::unique_ptr<Queue> input_queue_;
  ExpertUsage usage_;
  Link link_;
  ExpertCache cache_;
  std::optional<Landing> landing_;
  Routes routes_;
  Guesser guesser_;
  Divider divider_;
  std::vector<HostLayer> host_layers_;
  int own_layers_ = 0;  // the others are the drafting head's
  CpuHelper* helper_ = nullptr;
  uint32_t ticket_ = 0;
  ExpertCounts counts_;
  std::vector<int> all_routes_;
  int most_picked_rows_ = 0, most_served_rows_ = 0;
  std::vector<ListedExpert> listed_;  // as the device has them
  std::optional<DriveMisses> drive_misses_;
  std::optional<Misses> misses_;
  const double link_pace_;
  RowRange pass_layers_;
  int pass_rows_ = 0;
  bool serves_misses_ = false, is_reviewed_ = false;
  double began_at_ = 0, trading_seconds_ = 0;
  bool picked_ = false;      // in the pass under way, the device finds its experts by itself
  std::vector<Wave> early_;  // sent during the layer or slice before

  // Of the layer under way.
  int layer_ = 0, first_row_ = 0, rows_ = 0, waves_ = 0;
  int predictions_ = 0;  // later layers whose routers have seen its input
  std::vector<int> chosen_;
  Flag cpu_done_;
  Wave downs_;
  std::vector<Use> on_cpu_;  // those that are split come last
  std::deque<Use> split_, waiting_, to_land_;
  size_t started_ = 0;  // how many of those waiting are in RAM, or on their way
};

}  // namespace ntx
