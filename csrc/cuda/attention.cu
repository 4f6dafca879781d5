// Attention over the paged cache, on tensor cores, with a running softmax.
//
// A block has one KV head and a tile of rows, whose query heads fill the MMAs' 16 rows together.
// Tiled (prefill): each warp has 16 queries of its own, and all warps read the same keys.
// Split (decode): there are only 16 queries, so the keys are shared out over warps and over blocks.
// Chained (exact, for any number of rows): tiled, with the keys in the chains of chains.cuh.
#include "cuda/attention_heads.cuh"
#include "cuda/attention_steps.cuh"
#include "cuda/sliced_attention.h"

namespace ntx::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;

// A warp for each head of each row. Queries are rotated in place.
template <int Size>
__global__ void __launch_bounds__(kThreads) rotate_kernel(const AttentionArguments arguments) {
  begin_kernel();
  const KvShape& shape = arguments.attention.shape;
  const int row = blockIdx.x, head = blockIdx.y * kWarps + warp_index();
  if (head < shape.heads) {
    float* query = arguments.attention.qkv + size_t(row) * shape.qkv_width() + head * shape.query_stride();
    rotate_head<Size>(arguments, row, query, arguments.attention.query_norm,
                      [&](int i, float value) { query[i] = value; });
  } else if (const int rest = head - shape.heads; rest < 2 * shape.kv_heads) {
    store_in_cache<Size>(arguments, row, arguments.plan.rows[row], rest % shape.kv_heads,
                         rest < shape.kv_heads);
  }
}

// Where each warp has keys of its own, quantised ones become halves only in the MMAs' operands. A lane then
// has other elements of a head than the MMA's layout says, which the order of the queries and of the results
// makes up for. Where all warps read the same keys, they share the work of widening them.
template <int Size, bool Split, bool Quantized>
class BlockAttention : Task<Size> {
  using Base = Task<Size>;
  using Base::arguments_, Base::tile_, Base::last_, Base::queries_, Base::first_seen_, Base::steps_;
  using Base::head_of, Base::row_of;

 public:
  // In a step, whose bytes hide the latency. The sums of the largest heads leave few registers for scores.
  static constexpr int kKeys = Split ? (Quantized ? 128 : 64) : (Size > 128 ? 32 : 64);

 private:
  static constexpr bool kPacked = Quantized && Split, kWidened = Quantized && !Split;
  using Fetcher = StepFetcher<Size, kKeys, Quantized>;
  using Read = StepLayout<Size, kKeys, kPacked>;  // by the MMAs
  static constexpr int kStepsBytes = 2 * Fetcher::kBytes + kWidened * Read::kBytes;
  static constexpr int kWarpKeys = Split ? kKeys / kWarps : kKeys;
  static constexpr int kQueryPitch = Size + 8;
  static_assert(!Split || kWarps * kQueries * sizeof(Part<Size>) <= kStepsBytes + kQueries * kQueryPitch * 4);

 public:
  // Keys, values, either of those widened, then queries if the block rotates them.
  static constexpr size_t shared_bytes(bool rotates) {
    return kStepsBytes + (rotates ? kQueries * kQueryPitch * 4 : 0);
  }

  __device__ __forceinline__ explicit BlockAttention(const AttentionArguments& arguments)
      : Base(arguments, kKeys, Split ? gridDim.z : 1), fetcher_(arguments, first_seen_, last_) {}

  __device__ __forceinline__ void run() {
    const int first_step = this->skipped_ + (Split ? blockIdx.z : 0) * this->split_steps_,
              end_step = lesser(steps_, first_step + this->split_steps_);
    if (first_step >= steps_) return;

    start(first_step, end_step, Split && arguments_.plan.independent, end_step == steps_, Split);
    for (int step = first_step; step < end_step; ++step) take_step(step, step + 1, end_step);
    NTX_UNROLL for (int half = 0; half < 2; ++half) totals_[half] = warp_sum<4>(totals_[half]);
    if constexpr (Split) {
      finish_split();
    } else {
      finish_tile();
    }
  }

  __device__ __forceinline__ void run_chains() {
    const ChainWalk walk(arguments_.chains, this->skipped_, steps_);
    int step = walk.start();
    const bool side_by_side = arguments_.chains.parts;
    start(step, steps_, arguments_.plan.independent, walk.takes(steps_ - 1), side_by_side);
    ChainSums<Size / 8, Size <= 128> joins[2];
    do {
      for (bool goes_on = step < steps_; goes_on;) {
        const int next = walk.after(step);
        take_step(step, next, steps_);
        goes_on = !walk.ends_chain(step), step = next;
      }
      NTX_UNROLL for (int half = 0; half < 2; ++half) {
        const int query = own_query(half);
        const float total = warp_sum<4>(totals_[half]);
        if (query < queries_) {
          joins[half].take(arguments_.attention, arguments_.chains, {row_of(query), head_of(query)},
                           peaks_[half], total, step == steps_, lane_index() % 4 == 0,
                           [&](auto visit) { each_pair(half, visit); });
        }
        restart(half, sums_, peaks_[half], totals_[half]);
      }
    } while (step < steps_);
  }

 private:
  // Fetches the first step and loads the queries. If `fused`, it rotates them too, and the block that
  // `has_last_step` stores the row's own key and value.
  __device__ __forceinline__ void start(int step, int end_step, bool fused, bool has_last_step, bool warms) {
    const auto first = fetcher_.locate(step);
    const auto fetch_first = [&] {
      fetcher_.fetch(false, first, end_step), fetcher_.fetch(true, first, end_step);
    };
    // Then earlier passes wrote all keys but the row's own.
    const bool early = fused && arguments_.plan.staged_count == 0;
    if (early) {
      fetch_first();
      const float* norm = warp_index() == 0 ? arguments_.attention.query_norm : arguments_.attention.key_norm;
      if (norm && warp_index() < 2) prefetch(norm + lane_index() * Size / kWarp);
    } else if (warms && step < end_step) {
      fetcher_.warm(first);
    }
    await_inputs();
    const bool has_own_key = fused && step + 1 == steps_;
    if (fused && has_last_step && warp_index() < 2)
      store_in_cache<Size>(arguments_, tile_.first, last_, blockIdx.y, warp_index() == 0);
    if (has_own_key) {
      await_copies<0>();
      __syncthreads();
    }
    if (has_own_key || !early) fetch_first();
    load_queries(fused);
  }

  __device__ __forceinline__ void take_step(int step, int next, int end_step) {
    const auto coming = fetcher_.locate(next);
    const auto with_step = [&](bool of_values, auto use) {
      await_copies<1>();
      __syncthreads();
      kWidened ? fetcher_.widen(of_values, step, operands(of_values)) : use();
      __syncthreads();
      fetcher_.fetch(of_values, coming, end_step);
      if (kWidened) use();
    };
    float scores[kWarpKeys / 8][4] = {};
    with_step(false, [&] { score(scores); });
    weigh(scores, step * kKeys + first_key());
    with_step(true, [&] { add_values(scores, step * kKeys + first_key()); });
  }

  static __device__ __forceinline__ uint8_t* operands(bool of_values) {
    return kWidened ? shared_memory() + 2 * Fetcher::kBytes : Fetcher::place(of_values);
  }
  static __device__ __forceinline__ uint8_t* keys() { return operands(false); }
  static __device__ __forceinline__ uint8_t* values() { return operands(true); }
  static __device__ __forceinline__ int first_key() { return Split ? warp_index() * kWarpKeys : 0; }
  // A lane has two queries, eight apart.
  static __device__ __forceinline__ int own_query(int half) {
    return (Split ? 0 : warp_index() * kQueries) + lane_index() / 4 + 8 * half;
  }
  __device__ __forceinline__ const float* input(int query) const {
    const KvShape& shape = arguments_.attention.shape;
    return arguments_.attention.qkv + size_t(row_of(query)) * shape.qkv_width() +
           head_of(query) * shape.query_stride();
  }

  // The scales of one of the warp's keys, two to a word.
  struct alignas(Size / 16) Scales {
    uint32_t words[Size / 64];
  };
  static __device__ __forceinline__ Scales load_scales(const uint8_t* step, int key) {
    return reinterpret_cast<const Scales*>(step + Read::kScalesAt)[first_key() + key];
  }
  static __device__ __forceinline__ uint32_t pair_scales(const Scales& low, const Scales& high, int group) {
    return pick_bytes(low.words[group / 2], high.words[group / 2], group % 2 ? 0x7632 : 0x5410);
  }

  // Lanes past the last query repeat it.
  __device__ __forceinline__ void load_queries(bool rotate) {
    float* rotated = reinterpret_cast<float*>(shared_memory() + kStepsBytes);
    if (rotate) {
      const Rotator<Size> rotator(arguments_, tile_.first, arguments_.attention.query_norm);
      const auto finish = [&](int query, const typename Rotator<Size>::Head& head) {
        rotator.rotate(head, [&](int i, float value) { rotated[query * kQueryPitch + i] = value; });
      };
      for (int query = warp_index(); query < queries_; query += 2 * kWarps) {
        const auto one = rotator.load(input(query)),
                   two = rotator.load(input(lesser(query + kWarps, queries_ - 1)));
        finish(query, one);
        if (query + kWarps < queries_) finish(query + kWarps, two);
      }
      __syncthreads();
    }
    // Scores come out in powers of two.
    const float scale = kLog2E * arguments_.attention.scale;
    NTX_UNROLL for (int half = 0; half < 2; ++half) {
      const int query = lesser(own_query(half), queries_ - 1);
      views_[half] = rotate ? last_ : arguments_.plan.rows[row_of(query)];
      const float* from = rotate ? rotated + query * kQueryPitch : input(query);
      NTX_UNROLL for (int i = 0; i < Size / 8; ++i) {
        const int pair = kPacked ? i / 2 * 8 + lane_index() % 4 * 2 + i % 2 : 4 * i + lane_index() % 4;
        const float2 two = reinterpret_cast<const float2*>(from)[pair];
        query_pairs_[half][i] = pack_halves(two.x * scale, two.y * scale);
      }
    }
  }

  __device__ __forceinline__ void score(float (&scores)[kWarpKeys / 8][4]) const {
    const unsigned own = Read::offset(first_key() + lane_index() % 8, lane_index() / 8);
    const auto &upper = query_pairs_[0], &lower = query_pairs_[1];
    const auto add = [&](int octet, int i, uint32_t first, uint32_t second) {
      mma(scores[octet], upper[i], lower[i], upper[i + 1], lower[i + 1], first, second);
    };
    NTX_UNROLL for (int at = 0; at < Read::kKeyBytes; at += 64) {
      NTX_UNROLL for (int octet = 0; octet < kWarpKeys / 8; ++octet) {
        const uint4 k = load_matrices<false>(keys() + Read::beyond(own, octet, at / 16));
        if constexpr (kPacked) {
          const Scales scales = load_scales(keys(), octet * 8 + lane_index() / 4);
          const uint32_t quants[] = {k.x, k.y, k.z, k.w};
          NTX_UNROLL for (int i = 0; i < 4; ++i) {
            const uint32_t by = pair_scales(scales, scales, at / 32 + i / 2);
            add(octet, at / 8 + 2 * i, widen_pair(quants[i], 0x4140, by), widen_pair(quants[i], 0x4342, by));
          }
        } else {
          add(octet, at / 16, k.x, k.y);
          add(octet, at / 16 + 2, k.z, k.w);
        }
      }
    }
  }

  // Turns the scores of the keys that a query sees into weights.
  __device__ __forceinline__ void weigh(float (&scores)[kWarpKeys / 8][4], int first_slot) {
    NTX_UNROLL for (int half = 0; half < 2; ++half) {
      const auto score = [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
      if (first_slot < views_[half].first || first_slot + kWarpKeys > views_[half].trunk) {
        NTX_UNROLL for (int at = 0; at < kWarpKeys; at += 32)
            hide_unseen(half, scores, at, views_[half].seen_from(first_slot + at, arguments_.pass.masks));
      }
      if (const BlockChoice& selection = arguments_.attention.selection; selection.bits) {
        const int row = row_of(lesser(own_query(half), queries_ - 1));
        const int block = lesser(first_slot, views_[half].slot) / kIndexBlock;
        const uint32_t chosen = selection.of(row)[block / 32] >> block % 32 >> lane_index() % 4 / 2;
        NTX_UNROLL for (int i = 0; i < kWarpKeys / 4; ++i) {
          if (!(chosen >> i / 2 * 2 & 1)) score(i) = -INFINITY;
        }
      }
      soften(half, scores, sums_, peaks_[half], totals_[half]);
    }
  }

  __device__ __forceinline__ void add_values(const float (&weights)[kWarpKeys / 8][4], int first_slot) {
    const unsigned own = Read::offset(first_key() + lane_index() % 16, lane_index() / 16);
    NTX_UNROLL for (int octet = 0; octet < kWarpKeys / 8; octet += 2) {
      const auto pair = [&](int i) {
        return pack_halves(weights[octet + i / 2][i % 2 * 2], weights[octet + i / 2][i % 2 * 2 + 1]);
      };
      const uint32_t a0 = pair(0), a1 = pair(1), a2 = pair(2), a3 = pair(3);
      if constexpr (kPacked) {
        Scales scales[4];  // of this lane's keys
        NTX_UNROLL for (int i = 0; i < 4; ++i) {
          const int key = (octet + i / 2) * 8 + lane_index() % 4 * 2 + i % 2;
          scales[i] = fetcher_.is_seen(first_slot + key) ? load_scales(values(), key) : Scales{};
        }
        NTX_UNROLL for (int group = 0; group < Read::kScales; ++group) {
          const uint4 v = load_matrices<true>(values() + Read::beyond(own, octet, 2 * group));
          const uint32_t early = pair_scales(scales[0], scales[1], group),
                         late = pair_scales(scales[2], scales[3], group);
          NTX_UNROLL for (int i = 0; i < 4; ++i) {  // the even and the odd elements of two runs of sixteen
            const uint32_t selector = i % 2 ? 0x4341 : 0x4240;
            mma(sums_[4 * group + i], a0, a1, a2, a3, widen_pair(i < 2 ? v.x : v.z, selector, early),
                widen_pair(i < 2 ? v.y : v.w, selector, late));
          }
        }
      } else {
        NTX_UNROLL for (int i = 0; i < Size / 8; i += 2) {
          const uint4 v = load_matrices<true>(values() + Read::beyond(own, octet, i));
          mma(sums_[i], a0, a1, a2, a3, v.x, v.y);
          mma(sums_[i + 1], a0, a1, a2, a3, v.z, v.w);
        }
      }
    }
  }

  // The lane's sums for one of its queries, by twos, with their place in the head.
  template <class Visit>
  __device__ __forceinline__ void each_pair(int half, Visit visit) const {
    NTX_UNROLL for (int i = 0; i < Size / 8; ++i) {
      if constexpr (kPacked) {
        visit(i / 2 * 8 + lane_index() % 4 * 2 + i % 2,
              float2{sums_[i / 2 * 2][2 * half + i % 2], sums_[i / 2 * 2 + 1][2 * half + i % 2]});
      } else {
        visit(4 * i + lane_index() % 4, float2{sums_[i][2 * half], sums_[i][2 * half + 1]});
      }
    }
  }

  __device__ __forceinline__ void write_sums(float* to, int half, float factor) const {
    each_pair(half, [&](int at, float2 two) {
      reinterpret_cast<float2*>(to)[at] = {two.x * factor, two.y * factor};
    });
  }

  __device__ __forceinline__ void finish_tile() const {
    NTX_UNROLL for (int half = 0; half < 2; ++half) {
      const int query = own_query(half);
      if (query < queries_)
        write_sums(this->out(query), half, this->final_factor(query, peaks_[half], totals_[half], 4));
    }
  }

  // Joins the warps' parts in shared memory. Those of several blocks are left to SplitJoin.
  __device__ __forceinline__ void finish_split() const {
    Part<Size>* by_warp = reinterpret_cast<Part<Size>*>(shared_memory());
    NTX_UNROLL for (int half = 0; half < 2; ++half) {
      if (own_query(half) >= queries_) continue;
      Part<Size>& part = by_warp[warp_index() * kQueries + own_query(half)];
      write_sums(part.sums, half, 1);
      if (lane_index() % 4 == 0) part.peak = peaks_[half], part.total = totals_[half];
    }
    __syncthreads();

    for (int query = warp_index(); query < queries_; query += kWarps) {
      const Joined<Size> joined(by_warp + query, kQueries, kWarps);
      gridDim.z == 1 ? this->finish(query, joined)
                     : joined.write(this->parts(gridDim.z)[blockIdx.z * kQueries + query]);
    }
  }

  const Fetcher fetcher_;
  RowView views_[2];
  uint32_t query_pairs_[2][Size / 8];
  float sums_[Size / 8][4] = {};
  float peaks_[2] = {kNoPeak, kNoPeak}, totals_[2] = {0, 0};
};

// The grid is (tiles, KV heads, splits). Left to itself, the compiler gives up on keeping the largest heads
// in registers.
template <int Size, bool Split, bool Quantized>
__global__ void __launch_bounds__(kThreads, Size > 128 ? 1 : 0)
    attention_kernel(const AttentionArguments arguments) {
  let_next_kernel_start();
  BlockAttention<Size, Split, Quantized>(arguments).run();
}

// The grid is (tiles, KV heads, chains that go side by side).
template <int Size, bool Quantized>
__global__ void __launch_bounds__(kThreads, Size > 128 ? 1 : 0)
    chained_kernel(const AttentionArguments arguments) {
  let_next_kernel_start();
  BlockAttention<Size, false, Quantized>(arguments).run_chains();
}

// The grid is (tiles, KV heads, queries).
template <int Size>
__global__ void __launch_bounds__(kWarp* kWarp)
    splits_kernel(const __grid_constant__ SplitArguments arguments) {
  let_next_kernel_start();
  const SplitJoin<Size> join(arguments);
}

struct JoinArguments {
  float* out;
  const float *log_totals, *other, *other_log_totals;
};

// A block for each head of each row.
__global__ void join_kernel(const JoinArguments arguments) {
  begin_kernel();
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  const float other = __ldcv(arguments.other + at);
  const float lead = arguments.log_totals[blockIdx.x] - __ldcv(arguments.other_log_totals + blockIdx.x);
  arguments.out[at] += (other - arguments.out[at]) / (1 + power_of_two(lead * kLog2E));
}

template <int Size, bool Quantized>
void launch_sized(Stream& stream, int multiprocessors, AttentionArguments arguments) {
  const KvShape& shape = arguments.attention.shape;
  const AttentionPlan& plan = arguments.plan;
  if (arguments.attention.only_reads) {
    launch_prepare_heads(stream, arguments.pass, plan, arguments.attention);
  } else if (!plan.independent || arguments.attention.only_stores) {
    const dim3 grid(arguments.pass.row_count, ceil_div(shape.heads + 2 * shape.kv_heads, kWarps));
    stream.launch(rotate_kernel<Size>, {grid, kThreads}, arguments);
  }
  if (arguments.attention.only_stores) return;
  dim3 grid(plan.tile_count, shape.kv_heads);
  const size_t tiled_bytes = BlockAttention<Size, false, Quantized>::shared_bytes(plan.independent);
  if (arguments.attention.exact) {
    const int rows = arguments.pass.row_count;
    arguments.chains =
        Chains::of(arguments.attention, rows, plan.tile_count * shape.kv_heads, shape.kv_heads,
                   kBlocksPerMultiprocessor * multiprocessors, multiprocessors, arguments.scratch.parts);
    grid.z = arguments.chains.side_by_side();
    stream.launch(chained_kernel<Size, Quantized>, {grid, kThreads, tiled_bytes}, arguments);
    return launch_join_chains(stream, rows, arguments.attention, arguments.chains);
  }
  if (!plan.split)
    return stream.launch(attention_kernel<Size, false, Quantized>, {grid, kThreads, tiled_bytes}, arguments);
  using Block = BlockAttention<Size, true, Quantized>;
  const int splits = grid.z =
      greater(1, lesser(kMaxSplits, kBlocksPerMultiprocessor * multiprocessors / int(grid.x * grid.y)));
  stream.launch(attention_kernel<Size, true, Quantized>, {grid, kThreads, Block::shared_bytes(true)},
                arguments);
  if (splits == 1) return;
  const int warps = ceil_div(splits, kPartsAtOnce);
  grid.z = plan.independent ? shape.heads_per_kv() : kQueries;
  stream.launch(splits_kernel<Size>, {grid, warps * kWarp, warps * sizeof(Part<Size>)},
                {arguments, Block::kKeys, splits});
}

template <int Size, bool Quantized>
void load_sized() {
  load_kernel(rotate_kernel<Size>);
  load_kernel(splits_kernel<Size>);
  load_kernel(attention_kernel<Size, false, Quantized>);
  load_kernel(attention_kernel<Size, true, Quantized>);
  load_kernel(chained_kernel<Size, Quantized>);
}

}  // namespace

std::vector<RowRange> plan_attention(const KvShape& shape, const Pass& pass, int multiprocessors, bool exact,
                                     AttentionPlan& plan) {
  static_assert(kMaxHeadsPerKv == kQueries);
  std::vector<RowRange> tiles = pass.tiles(kQueries / shape.heads_per_kv());
  plan.independent = pass.sequences.size() == pass.rows.size();
  plan.split = !exact && (plan.independent ||
                          int(tiles.size()) * shape.kv_heads <= kBlocksPerMultiprocessor * multiprocessors);
  if (!plan.split) tiles = pass.tiles(kWarps * kQueries / shape.heads_per_kv());
  plan.tile_count = int(tiles.size());
  return tiles;
}

size_t attention_parts_bytes(int multiprocessors) {
  return size_t(kBlocksPerMultiprocessor) * multiprocessors * kQueries * sizeof(Part<256>);
}

void launch_attention(Stream& stream, int multiprocessors, const PassView& pass, const AttentionPlan& plan,
                      const Attention& attention, const SplitScratch& scratch) {
  const auto sized = [size = attention.shape.head_size]<bool Quantized>() {
    return size == 64    ? launch_sized<64, Quantized>
           : size == 128 ? launch_sized<128, Quantized>
                         : launch_sized<256, Quantized>;
  };
  const auto launch = attention.shape.quantized ? sized.operator()<true>() : sized.operator()<false>();
  AttentionArguments arguments{pass, plan, attention, scratch};
  if (attention.only_reads) arguments.plan.independent = false;  // or the kernel would store
  launch(stream, multiprocessors, arguments);
}

void launch_join_attention(Stream& stream, int rows, const Attention& attention, const float* other) {
  const KvShape& shape = attention.shape;
  stream.launch(join_kernel, {dim3(rows * shape.heads), shape.head_size},
                {attention.out, attention.log_totals, other, other + rows * shape.query_width()});
}

void load_attention_kernels() {
  load_sized<64, false>();
  load_sized<64, true>();
  load_sized<128, false>();
  load_sized<128, true>();
  load_sized<256, false>();
  load_sized<256, true>();
  load_kernel(join_kernel);
}

}  // namespace ntx::cuda
