// Before and after a mixture's experts: the routers' logits, their picks, and the weighted sum.
#include <algorithm>

#include "cuda/expert_kernels.h"
#include "cuda/picker.cuh"

namespace ntx::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kLongPass = 32;  // rows, from which blocks with more sums each still fill the card

struct RouteArguments {
  Router routers[kMaxRouters];
  const float* values;
  int rows, width, experts, out_stride;
};

__device__ __forceinline__ float4 times(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}
__device__ __forceinline__ float add_dot(float4 a, float4 b, float sum) {
  return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, fmaf(a.w, b.w, sum))));
}

// All in floats, since rounding could change a choice. A block has some rows and experts, whose numbers
// change no bit.
template <int Rows, int Experts>
__global__ void __launch_bounds__(kThreads) route_kernel(const __grid_constant__ RouteArguments arguments) {
  static_assert(Rows * Experts <= kThreads);
  let_next_kernel_start();
  const Router& router = arguments.routers[blockIdx.z];
  const int first_expert = blockIdx.x * Experts, first = blockIdx.y * Rows, units = arguments.width / 4;
  const int rows = lesser(Rows, arguments.rows - first),
            experts = lesser(Experts, arguments.experts - first_expert);
  const float4* weights = reinterpret_cast<const float4*>(router.weights) + size_t(first_expert) * units;
  const float4* values = reinterpret_cast<const float4*>(arguments.values) + size_t(first) * units;
  if (blockIdx.y == 0) prefetch_all(weights, experts * units * 16);
  if (blockIdx.x + blockIdx.y == 0 && router.norm) prefetch_all(router.norm, units * 16);
  await_inputs();
  float sums[Rows][Experts + 1] = {};  // the last is of the row's squares
#pragma unroll(Rows == 1 ? 4 : 1)
  for (int i = threadIdx.x; i < units; i += kThreads) {
    const float4 norm = router.norm ? reinterpret_cast<const float4*>(router.norm)[i] : float4{1, 1, 1, 1};
    float4 own[Experts];
    NTX_UNROLL for (int expert = 0; expert < Experts; ++expert) {
      own[expert] = times(weights[lesser(expert, experts - 1) * units + i], norm);
    }
    NTX_UNROLL for (int row = 0; row < Rows; ++row) {
      const float4 value = values[lesser(row, rows - 1) * units + i];
      NTX_UNROLL for (int at = 0; at <= Experts; ++at) {
        sums[row][at] = add_dot(at < Experts ? own[at % Experts] : value, value, sums[row][at]);
      }
    }
  }
  auto& parts = *reinterpret_cast<float (*)[Rows][Experts + 1][kWarps]>(shared_memory());
  NTX_UNROLL for (int row = 0; row < Rows; ++row) {
    NTX_UNROLL for (int at = 0; at <= Experts; ++at) {
      const float part = warp_sum(sums[row][at]);
      if (lane_index() == 0) parts[row][at][warp_index()] = part;
    }
  }
  __syncthreads();
  const int row = threadIdx.x / Experts, expert = threadIdx.x % Experts;
  if (row >= rows || expert >= experts) return;
  float dot = 0, square = 0;
  NTX_UNROLL for (int warp = 0; warp < kWarps; ++warp) {
    dot += parts[row][expert][warp], square += parts[row][Experts][warp];
  }
  router.logits[size_t(first + row) * arguments.out_stride + first_expert + expert] =
      dot * (router.norm ? inverse_rms(square, arguments.width, router.norm_epsilon) : 1) +
      (router.bias ? router.bias[first_expert + expert] : 0);
}

template <int Rows, int Experts>
void launch_route_tiles(Stream& stream, const RouteArguments& arguments, int routers) {
  const dim3 grid(ceil_div(arguments.experts, Experts), ceil_div(arguments.rows, Rows), routers);
  stream.launch(route_kernel<Rows, Experts>, {grid, kThreads, Rows * (Experts + 1) * kWarps * sizeof(float)},
                arguments);
}

__global__ void __launch_bounds__(kWarp) pick_kernel(const __grid_constant__ Picking picking) {
  begin_kernel();
  Picker(picking).run(blockIdx.x);
}

// `choice` gives the place and the weight of one of the pass's choices.
template <class Chooser>
__device__ __forceinline__ void combine(const Combination& arguments, Chooser choice) {
  begin_kernel();
  const int i = blockIdx.y * kThreads + threadIdx.x;
  if (i >= arguments.width) return;
  float& value = arguments.values[size_t(blockIdx.x) * arguments.width + i];
  float sum = value;
  for (int index = 0; index < arguments.active; ++index) {
    const Choice own = choice(blockIdx.x * arguments.active + index);
    sum = fmaf(own.weight, arguments.outputs[size_t(own.place) * arguments.width + i], sum);
  }
  value = sum;
}

__global__ void combine_kernel(const Combination arguments) {
  combine(arguments, [&](int index) { return arguments.choices[index]; });
}

struct PickedCombination {
  Combination combination;
  const Pick* picks;
};

__global__ void combine_picked_kernel(const PickedCombination arguments) {
  combine(arguments.combination, [&](int index) { return Choice{index, arguments.picks[index].weight}; });
}

}  // namespace

void launch_route(Stream& stream, int rows, const float* values, int width, int experts, int out_stride,
                  std::span<const Router> routers) {
  require(routers.size() <= kMaxRouters, "too many routers for one launch");
  RouteArguments arguments{{}, values, rows, width, experts, out_stride};
  std::copy(routers.begin(), routers.end(), arguments.routers);
  const auto launch = rows >= kLongPass ? launch_route_tiles<8, 8>
                      : rows > 1        ? launch_route_tiles<4, 1>
                                        : launch_route_tiles<1, 1>;
  launch(stream, arguments, int(routers.size()));
}

void launch_pick(Stream& stream, int rows, const Picking& picking) {
  stream.launch(pick_kernel, {dim3(rows), kWarp, Picker::shared_bytes(picking)}, picking);
}

void launch_combine(Stream& stream, int rows, const Combination& combination) {
  stream.launch(combine_kernel, {dim3(rows, ceil_div(combination.width, kThreads)), kThreads}, combination);
}

void launch_combine_picked(Stream& stream, int rows, const Combination& combination, const Pick* picks) {
  stream.launch(combine_picked_kernel, {dim3(rows, ceil_div(combination.width, kThreads)), kThreads},
                {combination, picks});
}

void load_mixture_kernels() {
  load_grouped_gemm_kernels();
  load_miss_kernels();
  load_kernel(route_kernel<1, 1>);
  load_kernel(route_kernel<4, 1>);
  load_kernel(route_kernel<8, 8>);
  load_kernel(pick_kernel);
  load_kernel(combine_picked_kernel);
  load_kernel(combine_kernel);
}

}  // namespace ntx::cuda
