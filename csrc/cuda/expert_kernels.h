// The host's side of the kernels that run many experts in one launch.
#pragma once

#include "core/picks.h"
#include "cuda/kernels.h"
#include "quant/formats.h"

namespace ntx::cuda {

// The parts of experts that share an input: gate and up, or down.
struct ExpertProducts {
  static constexpr int kMostParts = 2;

  int first_part, parts;
  int outputs;  // of each
  WeightType types[kMostParts];
  float* outs[kMostParts];  // [place][outputs]

  // Or else the input has the pass's rows.
  NTX_INLINE bool by_place() const { return first_part == kDown; }
  std::vector<Product> formats() const {
    std::vector<Product> products(parts);
    for (int i = 0; i < parts; ++i) products[i].type = types[i];
    return products;
  }
  bool mixes_sets() const { return parts > 1 && set_of(types[0]) != set_of(types[1]); }
  ExpertProducts only(int i) const { return {first_part + i, 1, outputs, {types[i]}, {outs[i]}}; }
};

// A place's input is row `rows[place]` of those prepared. Without `rows`, they start at `first_place`.
struct GroupedInput {
  GemmInput prepared;
  int width;
  const int* rows;
  int first_place;
};

// An output's bits depend on its row of weights and its row of input, and on nothing else in the launch.
void launch_grouped_gemm(Stream& stream, const GroupedInput& input, const ExpertProducts& products,
                         std::span<const ExpertJob> jobs);
// The same bits for so many picks, from the input's first place on. Each is a tile of its own.
void launch_picked_gemm(Stream& stream, const GroupedInput& input, const ExpertProducts& products,
                        const PickedExperts& picked, int places);
// How many prepared rows that room holds.
int gemm_rows_within(size_t fragment_bytes, int width);
void load_grouped_gemm_kernels();

void launch_pick(Stream& stream, int rows, const Picking& picking);
void launch_picked_gemv(Stream& stream, const Card& card, const InputView& input,
                        const ExpertProducts& products, const PickedExperts& picked, int places,
                        int later_row_bytes);
void launch_combine_picked(Stream& stream, int rows, const Combination& combination, const Pick* picks);

void launch_deal(Stream& stream, int rows, const Picking& picking, const MissWork& misses,
                 std::span<const Transfer> transfers);
void launch_pull(Stream& stream, const Card& card, const MissWork& misses);
// Waits for the CPU, and puts its outputs among the device's.
void launch_take_served(Stream& stream, int places, const ExpertWork& work, const MissWork& misses,
                        const Patience& patience);
void load_miss_kernels();

}  // namespace ntx::cuda
