// A block has 16 or 32 queries of one KV head, and goes through their keys a page at a time. For each 16,
// each of a few warps has a slice of the head's values: they add up their parts of the scores, and each then
// sums its own slice of the result. The pages are the steps of chains.cuh.
#include "cuda/sliced_attention.h"

#include <numeric>

#include "base/half.h"
#include "cuda/chains.cuh"

namespace ntx::cuda {
namespace {

constexpr int kWarpQueries = 16;
constexpr int kPreparingWarps = 4;

// Large heads leave a multiprocessor room for one block, whose keys had better serve more queries.
NTX_INLINE constexpr int block_queries(int head_size) { return (head_size > 128 ? 2 : 1) * kWarpQueries; }

// With a Listing, a block's queries are of one row, and its "pages" are runs of the list.
enum class Keys { kPlain, kBiased, kListed };

struct SlicedArguments {
  PassView pass;
  AttentionPlan plan;
  Attention attention;
  Chains chains = {};
  int runs = 0;  // of a block's queries in a tile
  const RowView* entry_rows = nullptr;

  __device__ __forceinline__ uint8_t* tile(const RowView& view, int slot, int kv_head, bool of_values) const {
    return pass.pages[view.table + slot / kPageSize].layer(attention.layer_offset) +
           attention.shape.attended_offset(kv_head, of_values);
  }
};

__device__ __forceinline__ void rotate_in_place(const SlicedArguments& arguments, int row, float* head,
                                                const float* norm) {
  const Attention& attention = arguments.attention;
  const int size = attention.shape.head_size;
  if (norm) {
    float squares = 0;
    for (int i = lane_index(); i < size; i += kWarp) squares += head[i] * head[i];
    const float factor = inverse_rms(warp_sum(squares), size, attention.norm_epsilon);
    for (int i = lane_index(); i < size; i += kWarp) head[i] *= factor * norm[i];
    __syncwarp();
  }
  const Rope& rope = attention.rope;
  for (int pair = lane_index(); pair < rope.pairs; pair += kWarp) {
    const Rotation by = arguments.pass.rotations[row * arguments.pass.row_rotations + rope.first + pair];
    float* first = head + attention.first_rotated() + (rope.split_halves ? pair : 2 * pair);
    float* second = first + (rope.split_halves ? rope.pairs : 1);
    const float x = *first, y = *second;
    *first = x * by.cos - y * by.sin, *second = x * by.sin + y * by.cos;
  }
  __syncwarp();
}

// A warp for each head of each row: the queries, then the keys, then the values.
__global__ void __launch_bounds__(kPreparingWarps* kWarp)
    prepare_kernel(const __grid_constant__ SlicedArguments arguments) {
  begin_kernel();
  const Attention& attention = arguments.attention;
  const KvShape& shape = attention.shape;
  const int row = blockIdx.x, index = blockIdx.y * kPreparingWarps + warp_index(),
            stored = index - shape.heads;
  float* all = attention.qkv + size_t(row) * shape.qkv_width();
  if (stored < 0)
    return rotate_in_place(arguments, row, all + index * shape.query_stride(), attention.query_norm);
  if (attention.only_reads || stored >= shape.tiles()) return;

  float* head = all + shape.first_key() + stored * shape.head_size;
  if (stored < shape.kv_heads) rotate_in_place(arguments, row, head, attention.key_norm);
  const RowView view = arguments.plan.rows[row];
  uint8_t* tile = arguments.tile(view, view.own_slot(), stored % shape.kv_heads, stored >= shape.kv_heads);
  const int start = view.own_slot() % kPageSize * shape.head_size;
  static_assert(KvShape::kGroup == kWarp);
  for (int i = lane_index(); i < shape.head_size; i += kWarp) {
    const float value = head[i];
    if (!shape.quantized) {
      reinterpret_cast<uint16_t*>(tile)[start + i] = float_to_half(value);
      continue;
    }
    const float peak = warp_max(fabsf(value));
    tile[start + i] = quantize_kv(value, peak);
    // A maximum drops NaN, which must reach the logits.
    const float scale = peak / 127 + warp_sum(value * 0);
    if (lane_index() == 0) shape.scales(tile)[(start + i) / kWarp] = float_to_half(scale);
  }
}

// The queries of a block, whose place in the grid is (tile and run, KV head).
struct Queries {
  const SlicedArguments& arguments;
  const RowRange tile;
  const int heads, first, count;

  // The longest tiles start first.
  __device__ __forceinline__ Queries(const SlicedArguments& arguments, int most)
      : arguments(arguments),
        tile(arguments.plan.tiles[(gridDim.x - 1 - blockIdx.x) / arguments.runs]),
        heads(arguments.attention.shape.heads_per_kv()),
        first(blockIdx.x % arguments.runs * most),
        count(lesser(most, tile.count * heads - first)) {}

  __device__ __forceinline__ int row(int query) const { return tile.first + (first + query) / heads; }
  __device__ __forceinline__ int head(int query) const {
    return blockIdx.y * heads + (first + query) % heads;
  }
  __device__ __forceinline__ Query operator[](int query) const { return {row(query), head(query)}; }
};

template <int Size, int Warps, Keys Kind>
class SlicedAttention {
  static constexpr int kSlice = Size / Warps;
  static constexpr int kPitch = round_up(2 * Size, 128);  // of a key in shared memory
  static constexpr int kTileBytes = kPageSize * kPitch;
  static constexpr int kScores = kWarpQueries * kPageSize / kWarp;  // of a lane
  static_assert(kSlice % 16 == 0);

 public:
  static constexpr int kThreads = block_queries(Size) / kWarpQueries * Warps * kWarp;
  // Two tiles, then each warp's part of the scores.
  static constexpr int kSharedBytes = 2 * kTileBytes + kThreads * kScores * 4;
  static_assert(kSharedBytes <= kSharedLimit);

  __device__ __forceinline__ explicit SlicedAttention(const Queries& queries)
      : arguments_(queries.arguments),
        queries_(queries),
        last_(arguments_.plan.rows[queries.row(queries.count - 1)]),
        first_seen_(last_.first) {
    for (int row = queries.row(0); row < queries.row(queries.count - 1); ++row)
      first_seen_ = lesser(first_seen_, arguments_.plan.rows[row].first);
  }

  // The two tiles are keys and values. Where keys serve as values, they are this page and the next.
  __device__ __forceinline__ void run() {
    const int skipped = Kind == Keys::kListed ? 0 : first_seen_ / kPageSize;
    const int pages = Kind == Keys::kListed ? ceil_div(listed(), kPageSize) : last_.slot / kPageSize + 1;
    const ChainWalk walk(arguments_.chains, skipped, pages);
    const bool latent = arguments_.attention.shape.latent;
    int page = walk.start(), next = walk.after(page), keys = 0;
    fetch(0, false, page, locate(page), pages);
    fetch(1, true, latent ? next : page, locate(latent ? next : page), pages);
    load_queries();
    do {
      for (bool goes_on = page < pages; goes_on; keys ^= latent) {
        const int values = latent ? keys : 1;
        const int later = walk.after(next), coming = latent ? later : next;
        const PageAddress address = locate(coming);
        float scores[kPageSize / 8][4] = {};
        await_copies<1>();
        __syncthreads();
        score(tile(keys), scores, page * kPageSize);
        if (!latent) fetch(keys, false, coming, address, pages);
        weigh(scores, page * kPageSize);
        if (!latent) {
          await_copies<1>();
          __syncthreads();
        }
        add_values(tile(values), scores);
        __syncthreads();
        goes_on = !walk.ends_chain(page), page = next, next = later;
        fetch(values, true, coming, address, pages);
      }
      finish_chain(page == pages);
    } while (page < pages);
  }

 private:
  static __device__ __forceinline__ uint8_t* tile(int index) { return shared_memory() + index * kTileBytes; }
  // A lane has two queries, eight apart.
  static __device__ __forceinline__ int own_query(int half) {
    return warp_index() / Warps * kWarpQueries + lane_index() / 4 + 8 * half;
  }
  static __device__ __forceinline__ int slice() { return warp_index() % Warps; }
  // Of 16 bytes of a key in its tile. They are shuffled as in attention_steps.cuh.
  static __device__ __forceinline__ unsigned offset(unsigned key, unsigned unit) {
    return key * kPitch + 16 * (unit ^ key % 8);
  }

  // Apart from fetching, so that other work can hide its load. Any page will do.
  __device__ __forceinline__ PageAddress locate(int page) const {
    if (Kind == Keys::kListed) return {};
    return arguments_.pass.pages[last_.table + lesser(page, last_.slot / kPageSize)];
  }

  __device__ __forceinline__ int listed() const { return arguments_.attention.listing.count(last_); }

  // Eight values of a tile, as halves. They are zeros unless `seen`.
  __device__ __forceinline__ void fetch_unit(uint8_t* to, uint8_t* from, int unit, bool quantized,
                                             bool seen) const {
    if (!quantized) return copy_async(to, from + 16 * unit, seen);
    const uint16_t* scales = reinterpret_cast<uint16_t*>(from + kPageSize * Size);
    const float scale = seen ? half_to_float(scales[8 * unit / KvShape::kGroup]) : 0;
    const uint64_t quants = reinterpret_cast<const uint64_t*>(from)[unit];
    const auto pair = [&](int i) {
      return pack_halves(scale * int8_t(quants >> 16 * i), scale * int8_t(quants >> (16 * i + 8)));
    };
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(1), pair(2), pair(3)};
  }

  // A warp takes one key at a time.
  __device__ __forceinline__ void fetch_listed(uint8_t* to, int first) const {
    const Attention& attention = arguments_.attention;
    const PageAddress* pages = arguments_.pass.pages;
    const int row = queries_.row(0), count = listed();
    for (int key = warp_index(); key < kPageSize; key += kThreads / kWarp) {
      const Listing::Key from = attention.listing.key(
          attention.shape, attention.layer_offset, pages + last_.table,
          pages + arguments_.entry_rows[row].table, last_, row, lesser(first + key, count - 1));
      for (int unit = lane_index(); unit < Size / 8; unit += kWarp)
        fetch_unit(to + offset(key, unit), from.tile, from.first / 8 + unit, from.quantized,
                   first + key < count);
    }
  }

  // Slots that no row sees become zeros: what they hold need not even be finite.
  __device__ __forceinline__ void fetch(int into, bool of_values, int page, PageAddress address,
                                        int end) const {
    const KvShape& shape = arguments_.attention.shape;
    if (page < end && Kind == Keys::kListed) {
      fetch_listed(tile(into), page * kPageSize);
    } else if (page < end) {
      uint8_t* from =
          address.layer(arguments_.attention.layer_offset) + shape.attended_offset(blockIdx.y, of_values);
      const auto fetch_all = [&](bool quantized) {
        constexpr int kUnits = Size / 8, kEach = kPageSize * kUnits / kThreads;
        NTX_UNROLL for (int i = 0; i < kEach; ++i) {
          const int unit = i * kThreads + opaque(threadIdx.x), key = unsigned(unit) / kUnits;
          const int slot = page * kPageSize + key;
          fetch_unit(tile(into) + offset(key, unit - key * kUnits), from, unit, quantized,
                     slot >= first_seen_ && slot <= last_.slot);
        }
      };
      shape.quantized ? fetch_all(true) : fetch_all(false);
    }
    commit_copies();
  }

  // Lanes past the last query repeat it. Scores come out in powers of two.
  __device__ __forceinline__ void load_queries() {
    const Attention& attention = arguments_.attention;
    const float scale = kLog2E * attention.scale;
    NTX_UNROLL for (int half = 0; half < 2; ++half) {
      const int query = lesser(own_query(half), queries_.count - 1), row = queries_.row(query);
      views_[half] = arguments_.plan.rows[row];
      const float* from = attention.qkv + size_t(row) * attention.shape.qkv_width() +
                          queries_.head(query) * attention.shape.query_stride() + slice() * kSlice;
      NTX_UNROLL for (int i = 0; i < kSlice / 8; ++i) {
        const float2 two = reinterpret_cast<const float2*>(from)[4 * i + lane_index() % 4];
        query_pairs_[half][i] = pack_halves(two.x * scale, two.y * scale);
      }
    }
  }

  // Each bias goes into one warp's part of the scores: the warps take the octets of keys in turn.
  __device__ __forceinline__ void add_biases(int half, float (&scores)[kPageSize / 8][4],
                                             int first_slot) const {
    constexpr int kOwn = kScores / 2 / Warps;
    const DistanceBias& bias = arguments_.attention.bias;
    if (views_[half].slot - first_slot - kPageSize >= bias.reach) return;
    const auto distance = [&](int own) {
      return views_[half].slot -
             (first_slot + (own / 2 * Warps + slice()) * 8 + lane_index() % 4 * 2 + own % 2);
    };
    const size_t query = queries_[lesser(own_query(half), queries_.count - 1)].place(arguments_.attention);
    float sums[kOwn] = {};
    for (int at = 0; at < bias.rank; at += 4) {
      const float4 state = load_four(bias.states + query * bias.rank + at);
      NTX_UNROLL for (int own = 0; own < kOwn; ++own) {
        const int within = greater(0, lesser(distance(own), bias.reach - 1));
        sums[own] += dot(state, load_four(bias.table + within * bias.rank + at));
      }
    }
    NTX_UNROLL for (int i = 0; i < kScores / 2; ++i) {
      const int own = i / 2 / Warps * 2 + i % 2;
      if (i / 2 % Warps == slice() && distance(own) >= 0 && distance(own) < bias.reach)
        scores[i / 2][2 * half + i % 2] += kLog2E * sums[own];
    }
  }

  // Every warp ends with the same whole scores, and no longer reads the keys.
  __device__ __forceinline__ void score(const uint8_t* keys, float (&scores)[kPageSize / 8][4],
                                        int first_slot) const {
    const unsigned key = lane_index() % 8 + lane_index() / 16 * 8;
    const unsigned unit = slice() * kSlice / 8 + lane_index() / 8 % 2;
    const auto &upper = query_pairs_[0], &lower = query_pairs_[1];
    NTX_UNROLL for (int i = 0; i < kSlice / 8; i += 2) {
      NTX_UNROLL for (int octet = 0; octet < kPageSize / 8; octet += 2) {
        const uint4 k = load_matrices<false>(keys + offset(key, unit + i) + octet * 8 * kPitch);
        mma(scores[octet], upper[i], lower[i], upper[i + 1], lower[i + 1], k.x, k.y);
        mma(scores[octet + 1], upper[i], lower[i], upper[i + 1], lower[i + 1], k.z, k.w);
      }
    }
    if constexpr (Kind == Keys::kBiased) {
      NTX_UNROLL for (int half = 0; half < 2; ++half) add_biases(half, scores, first_slot);
    }
    float4* parts = reinterpret_cast<float4*>(tile(2)) + threadIdx.x;
    NTX_UNROLL for (int i = 0; i < kScores / 4; ++i) {
      parts[i * kThreads] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    }
    __syncthreads();
    NTX_UNROLL for (int i = 0; i < kScores / 4; ++i) {
      float (&sums)[4] = scores[i];
      sums[0] = sums[1] = sums[2] = sums[3] = 0;
      NTX_UNROLL for (int other = 0; other < Warps; ++other) {
        const float4 four = parts[i * kThreads + (other - slice()) * kWarp];
        sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
      }
    }
  }

  // Turns the scores of the keys that a query sees into weights.
  __device__ __forceinline__ void weigh(float (&scores)[kPageSize / 8][4], int first_slot) {
    NTX_UNROLL for (int half = 0; half < 2; ++half) {
      if (Kind == Keys::kListed || first_slot < views_[half].first ||
          first_slot + kPageSize > views_[half].trunk) {
        hide_unseen(half, scores, 0,
                    Kind == Keys::kListed ? lowest_bits(listed() - first_slot)
                                          : views_[half].seen_from(first_slot, arguments_.pass.masks));
      }
      soften(half, scores, sums_, peaks_[half], totals_[half]);
    }
  }

  __device__ __forceinline__ void add_values(const uint8_t* values,
                                             const float (&weights)[kPageSize / 8][4]) {
    const unsigned key = lane_index() % 16, unit = slice() * kSlice / 8 + lane_index() / 16;
    NTX_UNROLL for (int octet = 0; octet < kPageSize / 8; octet += 2) {
      const auto pair = [&](int i) {
        return pack_halves(weights[octet + i / 2][i % 2 * 2], weights[octet + i / 2][i % 2 * 2 + 1]);
      };
      const uint32_t a0 = pair(0), a1 = pair(1), a2 = pair(2), a3 = pair(3);
      NTX_UNROLL for (int i = 0; i < kSlice / 8; i += 2) {
        const uint4 v = load_matrices<true>(values + offset(key, unit + i) + octet * 8 * kPitch);
        mma(sums_[i], a0, a1, a2, a3, v.x, v.y);
        mma(sums_[i + 1], a0, a1, a2, a3, v.z, v.w);
      }
    }
  }

  __device__ __forceinline__ void finish_chain(bool is_last) {
    NTX_UNROLL for (int half = 0; half < 2; ++half) {
      const float total = warp_sum<4>(totals_[half]);
      const auto each_pair = [&](auto visit) {
        NTX_UNROLL for (int i = 0; i < kSlice / 8; ++i) {
          visit(slice() * kSlice / 2 + lane_index() % 4 + 4 * i,
                float2{sums_[i][2 * half], sums_[i][2 * half + 1]});
        }
      };
      if (own_query(half) < queries_.count) {
        joins_[half].take(arguments_.attention, arguments_.chains, queries_[own_query(half)], peaks_[half],
                          total, is_last, slice() == 0 && lane_index() % 4 == 0, each_pair);
      }
      restart(half, sums_, peaks_[half], totals_[half]);
    }
  }

  const SlicedArguments& arguments_;
  const Queries& queries_;
  const RowView last_;
  int first_seen_;

  RowView views_[2];
  uint32_t query_pairs_[2][kSlice / 8];
  float sums_[kSlice / 8][4] = {};
  float peaks_[2] = {kNoPeak, kNoPeak}, totals_[2] = {0, 0};
  ChainSums<kSlice / 8, false> joins_[2];
};

// The grid is (tiles and their runs, KV heads, chains that go side by side).
template <int Size, int Warps, Keys Kind = Keys::kPlain>
__global__ void __launch_bounds__((SlicedAttention<Size, Warps, Kind>::kThreads), 1)
    sliced_kernel(const __grid_constant__ SlicedArguments arguments) {
  begin_kernel();
  const Queries queries(arguments, block_queries(Size));
  if (queries.count > 0) SlicedAttention<Size, Warps, Kind>(queries).run();
}

// The fewest whose queries are whole runs.
int tile_rows(const KvShape& shape) {
  const int run = block_queries(shape.head_size);
  return shape.listed ? 1 : run / std::gcd(run, shape.heads_per_kv());
}

int blocks_at_once(const KvShape& shape, int multiprocessors) {
  return (shape.head_size > 128 ? 1 : 6) * multiprocessors;
}

template <int Size, int Warps, Keys Kind = Keys::kPlain>
void launch_sized(Stream& stream, dim3 grid, const SlicedArguments& arguments) {
  using Block = SlicedAttention<Size, Warps, Kind>;
  stream.launch(sliced_kernel<Size, Warps, Kind>, {grid, Block::kThreads, Block::kSharedBytes}, arguments);
}

}  // namespace

std::vector<RowRange> plan_sliced_attention(const KvShape& shape, const Pass& pass, AttentionPlan& plan) {
  const std::vector<RowRange> tiles = pass.tiles(tile_rows(shape));
  plan.independent = pass.sequences.size() == pass.rows.size();
  plan.split = false;
  plan.tile_count = int(tiles.size());
  return tiles;
}

void launch_prepare_heads(Stream& stream, const PassView& pass, const AttentionPlan& plan,
                          const Attention& attention) {
  const int heads = attention.shape.heads + (attention.only_reads ? 0 : attention.shape.tiles());
  stream.launch(prepare_kernel,
                {dim3(pass.row_count, ceil_div(heads, kPreparingWarps)), kPreparingWarps * kWarp},
                {pass, plan, attention});
}

void launch_sliced_attention(Stream& stream, int multiprocessors, const PassView& pass,
                             const AttentionPlan& plan, const RowView* entry_rows, const Attention& attention,
                             float* parts) {
  launch_prepare_heads(stream, pass, plan, attention);
  if (attention.only_stores) return;
  const KvShape& shape = attention.shape;
  const int rows = plan.independent ? 1 : lesser(pass.row_count, tile_rows(shape));
  const auto runs_of = [&](int count) {
    return ceil_div(count * shape.heads_per_kv(), block_queries(shape.head_size));
  };
  const int runs = runs_of(rows);
  const Chains chains =
      Chains::of(attention, pass.row_count, plan.tile_count * runs * shape.kv_heads,
                 runs_of(1) * shape.kv_heads, blocks_at_once(shape, multiprocessors), multiprocessors, parts);
  const SlicedArguments arguments{pass, plan, attention, chains, runs, entry_rows};
  const auto launch = shape.biased             ? launch_sized<128, 2, Keys::kBiased>
                      : shape.listed           ? launch_sized<512, 4, Keys::kListed>
                      : shape.head_size == 32  ? launch_sized<32, 2>
                      : shape.head_size == 96  ? launch_sized<96, 2>
                      : shape.head_size == 512 ? launch_sized<512, 4>
                                               : launch_sized<576, 4>;
  launch(stream, dim3(plan.tile_count * runs, shape.kv_heads, chains.side_by_side()), arguments);
  launch_join_chains(stream, pass.row_count, attention, chains);
}

void load_sliced_attention_kernels() {
  load_kernel(prepare_kernel);
  load_kernel(sliced_kernel<32, 2>);
  load_kernel(sliced_kernel<96, 2>);
  load_kernel(sliced_kernel<128, 2, Keys::kBiased>);
  load_kernel(sliced_kernel<512, 4, Keys::kListed>);
  load_kernel(sliced_kernel<512, 4>);
  load_kernel(sliced_kernel<576, 4>);
}

}  // namespace ntx::cuda
