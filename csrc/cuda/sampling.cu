// A row's best token, and the likeliest ones for a drafter. Draws are in draw.cu.
#include "cuda/block.cuh"
#include "cuda/draw.h"

namespace ntx::cuda {
namespace {

constexpr int kThreads = 1024;

// Calls visit(token, logit) for each of this thread's tokens, with so many loads in flight.
template <int AtOnce, class Visit>
__device__ __forceinline__ void scan(const float* logits, int count, Visit visit) {
  for (int first = threadIdx.x; first < count; first += AtOnce * kThreads) {
    float loaded[AtOnce];
    NTX_UNROLL for (int i = 0; i < AtOnce; ++i) loaded[i] = logits[lesser(first + i * kThreads, count - 1)];
    NTX_UNROLL for (int i = 0; i < AtOnce; ++i) {
      if (first + i * kThreads < count) visit(first + i * kThreads, loaded[i]);
    }
  }
}

// Applies a reduction over a warp to the whole block. Every thread gets the result.
template <class T, class Reduce>
__device__ __forceinline__ T over_block(T value, Reduce reduce) {
  static_assert(kThreads == kWarp * kWarp);
  T* by_warp = reinterpret_cast<T*>(shared_memory());
  value = reduce(value);
  __syncthreads();
  if (lane_index() == 0) by_warp[warp_index()] = value;
  __syncthreads();
  return reduce(by_warp[lane_index()]);
}

__device__ __forceinline__ float block_max(float value) {
  return over_block(value, [](float each) { return warp_max(each); });
}

__device__ __forceinline__ float block_sum(float value) {
  return over_block(value, [](float each) { return warp_sum(each); });
}

struct BestArguments {
  const float* logits;
  int stride, count;
  int* best;
  SplitScratch scratch;
};

// Of equal logits the first wins, as on the CPU. kNotFinite wins over all.
__device__ __forceinline__ Candidate block_best(Candidate own) {
  const float peak = block_max(own.logit);
  static_assert(kNotFinite < 0);
  return {peak, over_block(own.logit == peak || own.token == kNotFinite ? own.token : INT32_MAX,
                           [](int each) { return __reduce_min_sync(kAllLanes, each); })};
}

// The grid is (rows, parts of a row).
__global__ void __launch_bounds__(kThreads) best_kernel(const BestArguments arguments) {
  begin_kernel();
  const int size = ceil_div(arguments.count, int(gridDim.y)), first = blockIdx.y * size;
  Candidate best{-INFINITY, INT32_MAX};
  float poison = 0;
  scan<4>(arguments.logits + size_t(blockIdx.x) * arguments.stride + first,
          lesser(size, arguments.count - first), [&](int token, float logit) {
            poison = fmaf(logit, 0, poison);
            if (logit > best.logit) best = {logit, first + token};
          });
  best = block_best({best.logit, poison != 0 ? kNotFinite : best.token});
  if (gridDim.y > 1) {
    float2* parts = reinterpret_cast<float2*>(arguments.scratch.parts) + blockIdx.x * gridDim.y;
    if (threadIdx.x == 0) parts[blockIdx.y] = {best.logit, __int_as_float(best.token)};
    if (!arrive_last(arguments.scratch.counters + blockIdx.x, gridDim.y)) return;
    const float2 part = __ldcg(parts + threadIdx.x % gridDim.y);
    best = block_best({part.x, __float_as_int(part.y)});
  }
  if (threadIdx.x == 0) arguments.best[blockIdx.x] = best.token;
}

struct ShortlistArguments {
  Shortlist* lists;
  int vocab_size;
};

// The bar for the list is the lowest of the peaks of 128 sets of tokens. So at least 128 tokens clear it, and
// about 700 as a rule, without any sorting.
__global__ void __launch_bounds__(kThreads) shortlist_kernel(const ShortlistArguments arguments) {
  begin_kernel();
  Shortlist& list = arguments.lists[blockIdx.x];
  const float* logits = list.logits;
  const float sharpness = 1.44269504f / list.temperature;
  float own_peak = -INFINITY;
  scan<32>(logits, arguments.vocab_size, [&](int, float logit) { own_peak = fmaxf(own_peak, logit); });

  int* count = reinterpret_cast<int*>(shared_memory()) + kWarp;
  Candidate* found = reinterpret_cast<Candidate*>(count + 2);
  if (threadIdx.x == 0) *count = 0;
  const float peak = block_max(own_peak), bar = -block_max(-warp_max<kThreads / 128>(own_peak));
  float rest = 0;
  scan<32>(logits, arguments.vocab_size, [&](int token, float logit) {
    if (logit < bar) {
      rest += power_of_two((logit - peak) * sharpness);
    } else if (const int place = atomicAdd(count, 1); place < Shortlist::kRoom) {
      found[place] = {logit, token};
    }
  });
  rest = block_sum(rest);
  for (int i = threadIdx.x; i < lesser(*count, +Shortlist::kRoom); i += kThreads)
    list.candidates[i] = found[i];
  if (threadIdx.x == 0) list.count = *count, list.rest_weight = rest;
}

}  // namespace

void launch_find_best(Stream& stream, int multiprocessors, const float* logits, int rows, int stride,
                      int count, int* best, const SplitScratch& scratch) {
  const int parts = greater(1, lesser(multiprocessors / rows, ceil_div(count, 4 * kThreads)));
  stream.launch(best_kernel, {dim3(rows, parts), kThreads, kWarp * sizeof(float)},
                {logits, stride, count, best, scratch});
}

void launch_shortlists(Stream& stream, std::span<Shortlist> lists, int vocab_size) {
  const size_t shared_bytes = (kWarp + 2) * sizeof(int) + sizeof(Shortlist::candidates);
  stream.launch(shortlist_kernel, {dim3(lists.size()), kThreads, shared_bytes}, {lists.data(), vocab_size});
}

void load_sampling_kernels() {
  load_kernel(best_kernel);
  load_kernel(shortlist_kernel);
  load_draw_kernels();
}

}  // namespace ntx::cuda
