#pragma once

#include <utility>

#include "graph/cpu_helper.h"
#include "graph/guesser.h"

namespace ntx {

// The CPU's side of a pass in which the device finds its experts by itself, though some are on the drive.
//
// Reads change what RAM holds in the middle of the pass, so the device takes nothing from there: the CPU
// computes every miss whole. For as long as the pass lasts, its thread has the cache and the usage to itself.
class DriveMisses {
 public:
  using JobOf = std::function<ExpertJob(int expert, const uint8_t* slot)>;

  // Up to which it loses less by the idle link than it saves by not steering.
  static int most_rows(const ExpertLayout& layout);
  DriveMisses(const ExpertLayout& layout, std::span<const HostLayer> layers, ExpertCache& cache,
              ExpertUsage& usage, ExpertCounts& counts, JobOf job_of, Trace& trace);

  void begin_pass() { longest_wait_ = 0; }
  // Until `ready`, the CPU's caches fetch what was guessed for the layer.
  void warm(cpu::Multiplier& multiplier, int layer, const std::function<bool()>& ready);
  // Computes the layer's misses. `logits` are those of so many later layers.
  void serve(cpu::Multiplier& multiplier, int layer, std::span<const Pick> picks, int later_layers,
             const float* logits);
  // Once the device has been told.
  void observe(int layer);

  // Between passes.
  double take_waited_seconds() { return std::exchange(waited_seconds_, 0); }
  // After a failed pass. Throws if waiting for the drive used up most of the device's patience in one layer,
  // which it can do without any single read timing out.
  void check_waits() const;

 private:
  void hold(int layer, std::span<const Pick> picks);
  bool start_reads();
  void await_any();
  void compute_arrived(cpu::Multiplier& multiplier, const HostLayer& layer, std::span<const Pick> picks);

  const ExpertLayout& layout_;
  const std::span<const HostLayer> layers_;
  ExpertCache& cache_;
  ExpertUsage& usage_;
  ExpertCounts& counts_;
  const JobOf job_of_;
  Trace& trace_;
  Routes routes_;
  Guesser guesser_;
  std::vector<int> row_of_place_;
  std::vector<int> waiting_, computed_;  // the layer's misses
  double waited_seconds_ = 0;            // for the drive
  double longest_wait_ = 0;              // of one layer in this pass, for slots too
};

}  // namespace ntx
