#include <algorithm>

#include "cuda/team.cuh"

namespace ntx::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kFewBlocks = 256;  // for these, latency counts, so each element gets a thread
constexpr int kSpreadThreads = 128;
constexpr int kLongestVector = 16384;  // of weights, that is fetched early

struct Chain {
  static constexpr int kLongest = 4;
  int length;
  RowWork links[kLongest];
};

// The grid is (rows, parts, blocks of a team).
__global__ void __launch_bounds__(kMostThreads) rowwise_kernel(const __grid_constant__ Chain chain) {
  let_next_kernel_start();
  for (int i = 0; i < chain.length && blockIdx.x + blockIdx.z == 0; ++i) {
    if (int(blockIdx.y) >= chain.links[i].parts) continue;
    NTX_UNROLL for (int operand = 1; operand < 4; ++operand) {
      const Slice& slice = chain.links[i].operands[operand];
      if (slice.row_stride == 0)
        prefetch_all(slice.data + blockIdx.y * slice.part_stride,
                     lesser(slice.count, kLongestVector) * sizeof(float));
    }
  }
  await_inputs();
  WholeBlock team{int(blockIdx.z * blockDim.x + threadIdx.x), int(gridDim.z * blockDim.x)};
  for (int i = 0; i < chain.length; ++i) {
    if (i > 0) team.wait();
    if (int(blockIdx.y) < chain.links[i].parts) chain.links[i].run(team, blockIdx.x, blockIdx.y);
  }
}

struct TeamShape {
  int threads, blocks;
};

TeamShape team_for(const RowWork& work, int rows, bool exact, bool spreads) {
  const int count = greater(work.operands[0].count, work.operands[1].count);
  const bool few = rows * work.parts <= kFewBlocks;
  if (few && spreads && count > kSpreadThreads) return {kSpreadThreads, ceil_div(count, kSpreadThreads)};
  const bool one_each = few && !exact && count <= kMostThreads;
  return {lesser(round_up(one_each ? count : ceil_div(count, WholeBlock::kAtOnce), kWarp), kMostThreads), 1};
}

}  // namespace

// The number of threads sets the order of a sum, so only links that want as many share a launch.
void launch_rowwise(Stream& stream, int rows, std::span<const RowWork> links, bool exact) {
  while (!links.empty()) {
    const int threads = team_for(links[0], rows, exact, false).threads;
    Chain chain{};
    int parts = 0;
    do {
      parts = greater(parts, links[0].parts);
      chain.links[chain.length++] = links[0];
      links = links.subspan(1);
    } while (!links.empty() && chain.length < Chain::kLongest &&
             team_for(links[0], rows, exact, false).threads == threads);
    // Blocks cannot wait for one another between links.
    const TeamShape team =
        team_for(chain.links[0], rows, exact, chain.length == 1 && chain.links[0].can_spread());
    stream.launch(rowwise_kernel, {dim3(rows, parts, team.blocks), team.threads, WholeBlock::kSharedBytes},
                  chain);
  }
}

void load_rowwise_kernels() { load_kernel(rowwise_kernel); }

}  // namespace ntx::cuda
