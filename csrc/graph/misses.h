#pragma once

#include "experts/layout.h"
#include "experts/routes.h"
#include "graph/cpu_helper.h"
#include "graph/drive_misses.h"
#include "graph/head_start.h"
#include "graph/network.h"

namespace ntx {

// The host's side of a pass in which the device finds its experts by itself, though some are in RAM.
//
// For each layer the device posts its picks, and takes its share of each miss over the link while the CPU
// computes the rest. Whichever of them was late gets a little less in the next pass. Until the next picks
// come, both fetch the experts that the next layer's router would choose from this layer's input. Beside a
// drive, DriveMisses takes them all.
class Misses {
 public:
  struct Traffic {
    int64_t cpu_bytes = 0, link_bytes = 0;
  };

  static size_t device_bytes(const Network& network);
  static size_t host_bytes(const Network& network);
  // `helper` and `drive` may be null.
  Misses(Device& device, const Network& network, const ExpertLayout& layout,
         std::span<const HostLayer> layers, const Pick* picks, const ListedExpert* listed,
         const Memory& transit, Link& link, CpuHelper* helper, DriveMisses* drive, Trace& trace);

  // Between passes. `job` has no weights unless the expert is in RAM.
  void list(int expert, const ExpertJob& job) { in_ram_[expert] = job; }
  void begin_pass(Executor& executor, RowRange layers, int rows);
  // How many later layers' routers see this one's input.
  int predicted_layers(int layer) const;
  // Posts their logits.
  Transfer prediction(int layer, const float* logits) const;
  MissWork work(int layer, const Pick* device_picks) const;
  // If the device has come to another layer, gives the link a head start on the one after it.
  bool follow_device();
  // The same to the end of a pass that is all queued. Returns whether it has seen the last layer's picks.
  bool follow_pass();
  // Once the device has finished.
  Traffic end_pass();
  // Once the helper is idle. Throws what made a read fail.
  void check_reads();

 private:
  using Shares = std::array<float, MissTerms::kMostCounted>;

  int end_layer() const { return pass_layers_.first + pass_layers_.count; }
  bool sends_ahead() const { return rows_ == 1 && head_start_.can_send(); }
  uint32_t ticket(int layer) const { return terms().first_ticket + layer; }
  MissTerms& terms() const;
  const Pick* picks(int layer) const;
  const ExpertJob& job(int layer, int index) const { return in_ram_[layers_[layer].first_expert + index]; }
  int part_rows(int layer, int part) const;
  size_t row_bytes(int layer, int part) const;
  size_t linked_bytes(int layer, int share) const;  // of one miss
  bool is_miss(int layer, int index) const;
  // The experts in RAM that the layer is likely to choose, the likeliest first.
  void predict(Routes& routes, int layer, std::vector<int>& likeliest) const;
  // Sets `places_`, with those of one expert together.
  void find_misses(int layer);
  void add_product(int layer, const ExpertJob& job, int part, int place, int share);
  void serve(cpu::Multiplier& multiplier);
  void serve_from_ram(cpu::Multiplier& multiplier, int layer);
  void serve_from_drive(cpu::Multiplier& multiplier, int layer);
  void tell_device(int layer);
  void warm(cpu::Multiplier& multiplier, int layer, const std::function<bool()>& ready);
  void expand(cpu::Multiplier& multiplier, int layer, int share);
  void contract(cpu::Multiplier& multiplier, int layer, int share);

  const Network& network_;
  const ExpertLayout& layout_;
  const std::span<const HostLayer> layers_;
  const Pick* const picks_;  // where they are posted
  const ListedExpert* const listed_;
  const Memory& transit_;
  CpuHelper* const helper_;
  DriveMisses* const drive_;
  Trace& trace_;
  const float link_pace_;
  PinnedMemory host_;
  std::unique_ptr<Memory> device_;
  std::vector<ExpertJob> in_ram_;
  HeadStart head_start_;
  float link_part_;             // of the rate of both together
  std::vector<Shares> shares_;  // for passes of one row, two, and so on

  RowRange pass_layers_;
  int rows_ = 0;
  Flag served_all_;
  int unfollowed_layer_ = 0;
  Routes follower_;

  // The helper's own.
  Routes predictor_;
  std::vector<int> places_;
  std::vector<Product> products_;
  std::vector<RowRange> inputs_;
  std::exception_ptr read_error_;
};

}  // namespace ntx
