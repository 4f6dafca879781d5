#include <algorithm>

#include "cuda/team.cuh"

namespace ntx::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kFewBlocks = 256;  // for these, latency counts, so each element gets a thread

struct Chain {
  static constexpr int kLongest = 4;
  int length;
  RowWork links[kLongest];
};

// The grid is (rows, parts).
__global__ void __launch_bounds__(kMostThreads) rowwise_kernel(const __grid_constant__ Chain chain) {
  begin_kernel();
  WholeBlock team;
  for (int i = 0; i < chain.length; ++i) {
    if (i > 0) team.wait();
    if (int(blockIdx.y) < chain.links[i].parts) chain.links[i].run(team, blockIdx.x, blockIdx.y);
  }
}

int threads_for(const RowWork& work, int rows, bool exact) {
  const int count = greater(work.operands[0].count, work.operands[1].count);
  const int wanted = !exact && rows * work.parts <= kFewBlocks ? count : ceil_div(count, 4);
  return lesser(round_up(wanted, kWarp), kMostThreads);
}

}  // namespace

// The number of threads sets the order of a sum, so only links that want as many share a launch.
void launch_rowwise(Stream& stream, int rows, std::span<const RowWork> links, bool exact) {
  while (!links.empty()) {
    const int threads = threads_for(links[0], rows, exact);
    Chain chain{};
    int parts = 0;
    do {
      parts = greater(parts, links[0].parts);
      chain.links[chain.length++] = links[0];
      links = links.subspan(1);
    } while (!links.empty() && chain.length < Chain::kLongest &&
             threads_for(links[0], rows, exact) == threads);
    stream.launch(rowwise_kernel, {dim3(rows, parts), threads, WholeBlock::kSharedBytes}, chain);
  }
}

void load_rowwise_kernels() { load_kernel(rowwise_kernel); }

}  // namespace ntx::cuda
