#pragma once

#include "experts/cache.h"
#include "experts/division.h"
#include "experts/routes.h"
#include "graph/cpu_helper.h"
#include "graph/program.h"

namespace ntx {

// Since loading. An expert is used once in a pass, however many rows choose it.
struct ExpertCounts {
  int64_t rows = 0;
  int64_t uses[kExpertTiers] = {};
  int64_t predicted_uses = 0;  // of those on the drive, whose reads had begun
  int64_t cpu_bytes = 0, link_bytes = 0, drive_bytes = 0;
};

// The feed-forward half of a mixture's layers.
//
// The calling thread waits for the router's logits, and then sets the drive, the CPU, the link and the device
// to work. It queues the next layer's attention while they do it.
class Mixture {
 public:
  static size_t host_bytes(const Dimensions& dims);
  Mixture(Device& device, Source& source, const ModelLayout& layout, const Weights& weights,
          float* activations, Executor& executor, Loader& loader, Trace& trace);
  ~Mixture();

  // `helper` may be null. It must be idle before this is destroyed.
  void start(CpuHelper* helper);
  void run(int layer, int rows);
  // After an abandoned pass.
  void settle() { link_.queue().synchronize(); }

  bool reads_drive() const { return cache_.reads_drive(); }
  const ExpertUsage& usage() const { return usage_; }
  ExpertCounts counts() const;
  // Of the last pass: [layer][row][choice].
  const std::vector<int>& routes() const { return all_routes_; }

 private:
  struct HostLayout;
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

  void await_router(bool predicts, bool shares);
  Wave deal_out(std::span<const int> experts, bool shares);
  ExpertWork work(bool on_cpu) const;
  ExpertJob job(const Use& use, const uint8_t* slot, bool on_cpu) const;
  Flag start_cpu();
  void start_reads();
  Wave next_wave(std::deque<Use>& uses, ExpertPart first_part);
  void compute(const Wave& wave, ExpertPart first_part);
  // Returns the downs of the split experts, which are on their way.
  Wave run_waves(const Wave& hits, Flag cpu_done);
  void finish_cpu(Flag cpu_done, const Wave& downs);
  void read_predicted();
  void promote(std::vector<int> experts);
  int places_in_half(size_t bytes) const { return int(layout_.experts.transit_bytes / 2 / bytes); }

  const ModelLayout& layout_;
  const Dimensions& dims_;
  const Weights& weights_;
  Executor& executor_;
  Trace& trace_;
  float* const activations_;
  const ActivationLayout offsets_;
  PinnedMemory host_;
  std::unique_ptr<Memory> transit_;
  std::unique_ptr<Fence> drained_[2];
  ExpertUsage usage_;
  Link link_;
  ExpertCache cache_;
  Routes routes_;
  Divider divider_;
  CpuHelper* helper_ = nullptr;
  uint32_t ticket_ = 0;
  ExpertCounts counts_;
  std::vector<int> all_routes_;

  // Of the layer under way.
  int layer_ = 0, rows_ = 0, waves_ = 0;
  bool predicts_ = false;
  std::vector<Use> on_cpu_;  // those that are split come last
  std::deque<Use> split_, waiting_;
  size_t started_ = 0;  // how many of those waiting are in RAM, or on their way
};

}  // namespace ntx
