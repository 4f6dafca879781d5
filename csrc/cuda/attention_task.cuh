// For attention.cu: what a block attends over, and how the parts of a softmax are joined.
#pragma once

#include "cuda/chains.cuh"

namespace ntx::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kQueries = 16;     // in a warp
constexpr int kPartsAtOnce = 4;  // that a warp joins, with all their loads in flight
constexpr int kMaxSplits = kPartsAtOnce * kWarp;

struct AttentionArguments {
  PassView pass;
  AttentionPlan plan;
  Attention attention;
  SplitScratch scratch;
  Chains chains = {};

  __device__ __forceinline__ uint8_t* tile(const RowView& view, int slot, int kv_head, bool of_values) const {
    return pass.pages[view.table + slot / kPageSize].layer(attention.layer_offset) +
           attention.shape.attended_offset(kv_head, of_values);
  }
};

// One query's attention over some of the keys.
template <int Size>
struct alignas(16) Part {
  float sums[Size];
  float peak, total;
};

// One warp joins `count` parts, `stride` apart. Lane i gets elements from i * Size / 32 on.
template <int Size>
struct Joined {
  static constexpr int kEach = Size / kWarp;
  float sums[kEach] = {};
  float peak, total;

  __device__ __forceinline__ Joined(const Part<Size>* parts, int stride, int count) {
    const auto load = [](const float* at) { return *reinterpret_cast<const float2*>(at); };
    float2 loaded[kPartsAtOnce][kEach / 2];
    const auto load_from = [&](int first) {
      NTX_UNROLL for (int i = 0; i < kPartsAtOnce; ++i) {
        const float* from = parts[lesser(first + i, count - 1) * stride].sums + lane_index() * kEach;
        NTX_UNROLL for (int j = 0; j < kEach / 2; ++j) loaded[i][j] = load(from + 2 * j);
      }
    };
    const float2 own = lane_index() < count ? load(&parts[lane_index() * stride].peak) : float2{kNoPeak, 0};
    load_from(0);
    peak = warp_max(own.x);
    const float weight = power_of_two(own.x - peak);
    total = warp_sum(weight * own.y);
    for (int first = 0; first < count; first += kPartsAtOnce) {
      if (first > 0) load_from(first);
      NTX_UNROLL for (int i = 0; i < kPartsAtOnce; ++i) {
        const float by = __shfl_sync(kAllLanes, lane_index() < count ? weight : 0.0f, first + i);
        NTX_UNROLL for (int j = 0; j < kEach / 2; ++j) {
          sums[2 * j] = fmaf(by, loaded[i][j].x, sums[2 * j]);
          sums[2 * j + 1] = fmaf(by, loaded[i][j].y, sums[2 * j + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void write(float* to, float factor) const {
    NTX_UNROLL for (int i = 0; i < kEach; ++i) to[lane_index() * kEach + i] = sums[i] * factor;
  }
  __device__ __forceinline__ void write(Part<Size>& part) const {
    write(part.sums, 1);
    if (lane_index() == 0) part.peak = peak, part.total = total;
  }
};

// A block's tile of rows for one KV head, and how its keys are cut into steps and splits. It reads only the
// pass's description.
template <int Size>
class Task {
 protected:
  __device__ __forceinline__ Task(const AttentionArguments& arguments, int step_keys, int most_splits)
      : arguments_(arguments),
        // The longest tiles start first.
        tile_(arguments.plan.tiles[gridDim.x - 1 - blockIdx.x]),
        last_(arguments.plan.rows[tile_.first + tile_.count - 1]),
        heads_(arguments.attention.shape.heads_per_kv()),
        queries_(tile_.count * heads_),
        first_seen_(first_seen_slot()),
        steps_(last_.slot / step_keys + 1),
        skipped_(first_seen_ / step_keys),
        split_steps_(ceil_div(steps_ - skipped_, most_splits)) {}

  __device__ __forceinline__ int row_of(int query) const { return tile_.first + query / heads_; }
  __device__ __forceinline__ int head_of(int query) const { return blockIdx.y * heads_ + query % heads_; }
  __device__ __forceinline__ float* out(int query) const {
    return arguments_.attention.out +
           (size_t(row_of(query)) * arguments_.attention.shape.heads + head_of(query)) * Size;
  }
  // [split][query]
  __device__ __forceinline__ Part<Size>* parts(int most_splits) const {
    return reinterpret_cast<Part<Size>*>(arguments_.scratch.parts) +
           (blockIdx.x * gridDim.y + blockIdx.y) * most_splits * kQueries;
  }
  // What turns a query's sums into its result. So many lanes have the query.
  __device__ __forceinline__ float final_factor(int query, float peak, float total, int lanes) const {
    return Query{row_of(query), head_of(query)}.final_factor(arguments_.attention, peak, total,
                                                             lane_index() % lanes == 0);
  }
  __device__ __forceinline__ void finish(int query, const Joined<Size>& joined) const {
    joined.write(out(query), final_factor(query, joined.peak, joined.total, kWarp));
  }

  const AttentionArguments& arguments_;
  const RowRange tile_;
  const RowView last_;
  const int heads_, queries_, first_seen_, steps_, skipped_, split_steps_;

 private:
  __device__ __forceinline__ int first_seen_slot() const {
    int first = last_.first;
    for (int row = 0; arguments_.attention.shape.window > 0 && row < tile_.count - 1; ++row)
      first = lesser(first, arguments_.plan.rows[tile_.first + row].first);
    return first;
  }
};

struct SplitArguments {
  AttentionArguments task;
  int step_keys, most_splits;
};

// A block joins one query's splits: each warp a few, and then one warp all those.
template <int Size>
struct SplitJoin : Task<Size> {
  __device__ __forceinline__ explicit SplitJoin(const SplitArguments& arguments)
      : Task<Size>(arguments.task, arguments.step_keys, arguments.most_splits) {
    const int splits = ceil_div(this->steps_ - this->skipped_, this->split_steps_);
    const int query = blockIdx.z, first = warp_index() * kPartsAtOnce;
    if (query >= this->queries_) return;
    await_inputs();
    Part<Size>* by_warp = reinterpret_cast<Part<Size>*>(shared_memory());
    if (first < splits) {
      const Joined<Size> joined(this->parts(arguments.most_splits) + first * kQueries + query, kQueries,
                                lesser(kPartsAtOnce, splits - first));
      joined.write(by_warp[warp_index()]);
    }
    __syncthreads();
    if (warp_index() == 0) this->finish(query, Joined<Size>(by_warp, 1, ceil_div(splits, kPartsAtOnce)));
  }
};

}  // namespace
}  // namespace ntx::cuda
