#include <algorithm>

#include "cuda/team.cuh"

namespace ntx::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kFewBlocks = 256;  // for these, latency counts, so each element gets a thread

// The grid is (rows, parts).
__global__ void __launch_bounds__(kMostThreads) rowwise_kernel(const __grid_constant__ RowWork work) {
  begin_kernel();
  WholeBlock team;
  work.run(team, blockIdx.x, blockIdx.y);
}

}  // namespace

void launch_rowwise(Stream& stream, int rows, const RowWork& work, bool exact) {
  const int count = greater(work.operands[0].count, work.operands[1].count);
  // The number of threads sets the order of a sum.
  const int wanted = !exact && rows * work.parts <= kFewBlocks ? count : ceil_div(count, 4);
  const int threads = lesser(round_up(wanted, kWarp), kMostThreads);
  stream.launch(rowwise_kernel, {dim3(rows, work.parts), threads, WholeBlock::kSharedBytes}, work);
}

void load_rowwise_kernels() { load_kernel(rowwise_kernel); }

}  // namespace ntx::cuda
