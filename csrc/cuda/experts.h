#pragma once

#include "cuda/expert_kernels.h"

namespace ntx::cuda {

// Chooses the kernels for a pass's experts. That depends on the pass's rows and on each expert's, and never
// on which experts are launched together, so the size of a cache changes no bit.
class CudaExperts final : public DeviceRouting {
 public:
  // They are the executor's, and hold nothing from one call to the next.
  struct Scratch {
    uint8_t* image;
    const GemmInput& gemm_input;
    const size_t& fragment_bytes;
    int scale_count;
  };

  CudaExperts(Stream& stream, const Card& card, const PassView& pass, const Patience& patience, bool exact,
              const Scratch& scratch)
      : stream_(stream), card_(card), pass_(pass), patience_(patience), exact_(exact), scratch_(scratch) {}

  void expand(const ExpertWork& work, std::span<const ExpertJob> jobs);
  void contract(const ExpertWork& work, std::span<const ExpertJob> jobs);

  void pick(const Picking& picking) override { launch_pick(stream_, pass_.row_count, picking); }
  int most_picked_rows(const ExpertWork& work) const override;
  void run_picked(const ExpertWork& work, const PickedExperts& picked) override;
  void deal(const Picking& picking, const MissWork& misses, std::span<const Transfer> transfers) override {
    launch_deal(stream_, pass_.row_count, picking, misses, transfers);
  }
  void run_dealt(const ExpertWork& work, const MissWork& misses) override;
  void combine_picked(const Combination& combination, const Pick* picks) override {
    launch_combine_picked(stream_, pass_.row_count, combination, picks);
  }

 private:
  struct Stage;

  void expand_picked(const ExpertWork& work, const PickedExperts& picked);
  void contract_picked(const ExpertWork& work, const PickedExperts& picked);
  void multiply(const Stage& stage, const ExpertWork& work, std::span<const ExpertJob> jobs);
  void multiply_grouped(const Stage& stage, const ExpertWork& work, std::span<const ExpertJob> jobs);
  void multiply_picked_exactly(const Stage& stage, const ExpertWork& work, const PickedExperts& picked);
  GemmInput gemm_input(const Stage& stage) const;
  int most_prepared_rows(const Stage& stage) const;

  Stream& stream_;
  const Card& card_;
  const PassView& pass_;
  const Patience& patience_;
  const bool exact_;  // every pass then takes the arithmetic of long ones
  const Scratch scratch_;
};

}  // namespace ntx::cuda
