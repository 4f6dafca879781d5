// Attention whose bits do not depend on how many blocks share a query's keys.
//
// The steps of a sequence's keys are dealt to a few chains, by their number. Each chain has a softmax of its
// own, and the chains are joined in their order: by one block that takes them in turn, or after a block for
// each has left its part.
#pragma once

#include "cuda/softmax.cuh"

namespace ntx::cuda {

struct Chains {
  static constexpr int kMost = 64;
  static constexpr int kMostExact = 32;  // since a long pass has to take as many in turn
  static constexpr int kPartExtra = 4;   // floats after a part's sums: its peak and its total

  int count = 1;
  float* parts = nullptr;  // [query][chain]. Without them, chains are taken in turn.

  // The chains go side by side while the pass's `tasks` leave room for the blocks that a card holds
  // `at_once`.
  static Chains of(const Attention& attention, int rows, int tasks, int tasks_of_one_row, int at_once,
                   int multiprocessors, float* parts);

  int side_by_side() const { return parts ? count : 1; }
  __device__ __forceinline__ float* part(const Attention& attention, Query query, int chain) const {
    return parts + (query.place(attention) * count + chain) * (attention.shape.head_size + kPartExtra);
  }
};

// After chains that went side by side.
void launch_join_chains(Stream& stream, int rows, const Attention& attention, const Chains& chains);

// The order in which a block takes the steps from `first` to `end`. After its last comes `end`.
class ChainWalk {
 public:
  __device__ __forceinline__ ChainWalk(const Chains& chains, int first, int end)
      : first_(first), end_(end), count_(chains.count), in_turn_(!chains.parts) {}

  __device__ __forceinline__ int start() const { return from(blockIdx.z); }
  __device__ __forceinline__ bool takes(int step) const {
    return in_turn_ || step % count_ == int(blockIdx.z);
  }
  __device__ __forceinline__ bool ends_chain(int step) const { return step + count_ >= end_; }
  __device__ __forceinline__ int after(int step) const {
    return !ends_chain(step) ? step + count_ : in_turn_ && step < end_ ? from(step % count_ + 1) : end_;
  }

 private:
  __device__ __forceinline__ int from(int chain) const {
    for (; chain < count_; ++chain) {
      const int step = first_ + (chain + count_ - first_ % count_) % count_;
      if (step < end_) return step;
      if (!in_turn_) break;
    }
    return end_;
  }

  const int first_, end_, count_;
  const bool in_turn_;
};

// A query's softmax over the chains so far. One in which it sees nothing changes no bit.
struct ChainJoin {
  float peak = kNoPeak, total = 0;

  struct Weights {
    float earlier, added;
    __device__ __forceinline__ float join(float sum, float more) const {
      return fmaf(sum, earlier, more * added);
    }
  };
  __device__ __forceinline__ Weights add(float chain_peak, float chain_total) {
    const float risen = fmaxf(peak, chain_peak);
    const Weights weights{power_of_two(peak - risen), power_of_two(chain_peak - risen)};
    peak = risen, total = weights.join(total, chain_total);
    return weights;
  }
};

// A lane's part of a query's chains, which is so many Pairs of sums. Between chains they wait InRegisters, or
// else where the result will be.
template <int Pairs, bool InRegisters>
class ChainSums : ChainJoin {
 public:
  // `each_pair(visit)` gives a chain's sums, with their place in the head.
  template <class EachPair>
  __device__ __forceinline__ void take(const Attention& attention, const Chains& chains, Query query,
                                       float chain_peak, float chain_total, bool is_last, bool reports,
                                       EachPair each_pair) {
    const int size = attention.shape.head_size;
    if (chains.parts) {
      float2* part = reinterpret_cast<float2*>(chains.part(attention, query, blockIdx.z));
      if (reports) part[size / 2] = {chain_peak, chain_total};
      return each_pair([&](int at, float2 two) { part[at] = two; });
    }
    const bool has_sums = total != 0;
    const Weights weights = add(chain_peak, chain_total);
    const float factor = is_last ? query.final_factor(attention, peak, total, reports) : 1;
    float2* out = reinterpret_cast<float2*>(attention.out + query.place(attention) * size);
    // All loads go before the first store, or each would wait for the one before.
    int loaded = 0, joined = 0, stored = 0;
    if constexpr (!InRegisters)
      each_pair([&](int at, float2) { sums_[loaded++] = has_sums ? out[at] : float2{0, 0}; });
    each_pair([&](int, float2 two) {
      float2& own = sums_[joined++];
      own = {weights.join(own.x, two.x), weights.join(own.y, two.y)};
    });
    if (InRegisters && !is_last) return;
    each_pair([&](int at, float2) {
      const float2 own = sums_[stored++];
      out[at] = {own.x * factor, own.y * factor};
    });
  }

 private:
  float2 sums_[Pairs] = {};
};

}  // namespace ntx::cuda
