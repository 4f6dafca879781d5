#include "cuda/chains.cuh"

namespace ntx::cuda {
namespace {

constexpr int kLargestHead = 576;

struct JoinArguments {
  Attention attention;
  Chains chains;
};

// The grid is (rows, heads), with a thread for each value.
__global__ void __launch_bounds__(kLargestHead) join_kernel(const __grid_constant__ JoinArguments arguments) {
  begin_kernel();
  const auto& [attention, chains] = arguments;
  const Query query{int(blockIdx.x), int(blockIdx.y)};
  const int size = blockDim.x;
  ChainJoin joined;
  float sum = 0;
  const auto part = [&](int chain) { return chains.part(attention, query, lesser(chain, chains.count - 1)); };
  for (int first = 0; first < chains.count; first += kWarp) {
    const float2 softmax = *reinterpret_cast<const float2*>(part(first + lane_index()) + size);
    float sums[kWarp];  // with all their loads in flight
    NTX_UNROLL for (int i = 0; i < kWarp; ++i) sums[i] = part(first + i)[threadIdx.x];
    NTX_UNROLL for (int i = 0; i < kWarp; ++i) {
      const float peak = __shfl_sync(kAllLanes, softmax.x, i), total = __shfl_sync(kAllLanes, softmax.y, i);
      if (first + i < chains.count) sum = joined.add(peak, total).join(sum, sums[i]);
    }
  }
  attention.out[query.place(attention) * size + threadIdx.x] =
      sum * query.final_factor(attention, joined.peak, joined.total, threadIdx.x == 0);
}

}  // namespace

size_t chain_parts_bytes(int multiprocessors) { return multiprocessors * 256 * kKiB; }

Chains Chains::of(const Attention& attention, int rows, int tasks, int tasks_of_one_row, int at_once,
                  int multiprocessors, float* parts) {
  const KvShape& shape = attention.shape;
  const int count = greater(
      1, attention.exact ? lesser(+kMostExact, at_once / tasks_of_one_row) : lesser(+kMost, at_once / tasks));
  const size_t bytes = size_t(rows) * shape.heads * count * (shape.head_size + kPartExtra) * sizeof(float);
  const bool spreads = count > 1 && tasks < at_once && bytes <= chain_parts_bytes(multiprocessors);
  return {count, spreads ? parts : nullptr};
}

void launch_join_chains(Stream& stream, int rows, const Attention& attention, const Chains& chains) {
  if (!chains.parts) return;
  stream.launch(join_kernel, {dim3(rows, attention.shape.heads), attention.shape.head_size},
                {attention, chains});
}

void load_chain_kernels() { load_kernel(join_kernel); }

}  // namespace ntx::cuda
