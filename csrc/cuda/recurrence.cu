// Layers with recurrent state: short convolutions, and the gated delta rule.
#include <algorithm>

#include "cuda/block.cuh"

namespace ntx::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;

template <class Work>
struct Arguments {
  RecurrenceView pass;
  Work work;
};

__device__ __forceinline__ void store_four(float* to, float4 value) {
  *reinterpret_cast<float4*>(to) = value;
}
__device__ __forceinline__ float4 scaled(float4 a, float by) {
  return {a.x * by, a.y * by, a.z * by, a.w * by};
}

// The grid is (rows, channels). A thread has four channels.
__global__ void __launch_bounds__(kThreads)
    convolve_kernel(const __grid_constant__ Arguments<Convolution> arguments) {
  constexpr int kTaps = Convolution::kTaps;
  const auto& [pass, work] = arguments;
  const int row = blockIdx.x, first = (blockIdx.y * kThreads + threadIdx.x) * 4;
  let_next_kernel_start();
  float4 weights[4], inputs[kTaps];
  NTX_UNROLL for (int i = 0; i < 4; ++i) weights[i] =
      load_four(work.weights + lesser(first + i, work.track.width - 1) * kTaps);
  if (first >= work.track.width) return;
  const float* tokens[kTaps];
  NTX_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
    tokens[tap] = work.track.earlier(pass, row, (kTaps - 1 - tap) * work.dilation);
    if (row == 0 && tokens[tap]) prefetch(tokens[tap] + first);
  }
  await_inputs();
  NTX_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
    inputs[tap] = tokens[tap] ? load_four(tokens[tap] + first) : float4{0, 0, 0, 0};
  }
  const auto& [a, b, c, d] = inputs;
  float* out = work.out + size_t(row) * work.out_stride + first;
  const float4 old = work.accumulate ? load_four(out) : float4{0, 0, 0, 0};
  store_four(out, {old.x + silu(dot(weights[0], {a.x, b.x, c.x, d.x})),
                   old.y + silu(dot(weights[1], {a.y, b.y, c.y, d.y})),
                   old.z + silu(dot(weights[2], {a.z, b.z, c.z, d.z})),
                   old.w + silu(dot(weights[3], {a.w, b.w, c.w, d.w}))});
}

// For one that is not plain. The grid is (rows, channels), and a thread has one channel.
__global__ void __launch_bounds__(kThreads)
    any_convolve_kernel(const __grid_constant__ Arguments<Convolution> arguments) {
  constexpr int kTaps = Convolution::kTaps;
  let_next_kernel_start();
  const auto& [pass, work] = arguments;
  const int row = blockIdx.x, channel = blockIdx.y * kThreads + threadIdx.x;
  if (channel >= work.track.width) return;
  const float* tokens[kTaps];
  NTX_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
    tokens[tap] = work.track.earlier(pass, row, (kTaps - 1 - tap) * work.dilation);
    if (row == 0 && tokens[tap]) prefetch(tokens[tap] + channel);
  }
  if (row == 0) prefetch(work.weights + channel * kTaps);
  if (row == 0 && work.bias) prefetch(work.bias + channel);
  await_inputs();
  work.run(tokens, row, channel);
}

// With the grid of convolve_kernel.
__global__ void __launch_bounds__(kThreads)
    recall_kernel(const __grid_constant__ Arguments<Convolution> arguments) {
  begin_kernel();
  const auto& [pass, work] = arguments;
  const int row = blockIdx.x, first = (blockIdx.y * kThreads + threadIdx.x) * 4;
  if (first >= work.track.width) return;
  const float* before = work.track.earlier(pass, row, 1);
  store_four(work.out + size_t(row) * work.out_stride + first,
             before ? load_four(before + first) : float4{0, 0, 0, 0});
}

// The kernels of a replay do not depend on one another, so one block waits, once its work is done.
__device__ __forceinline__ void end_replay(const RecurrenceView& pass) {
  if (pass.rows == 0 && blockIdx.x + blockIdx.y + blockIdx.z == 0) await_inputs();
}

// A replay keeps the tracks of many layers at once, since launches would take most of its time.
constexpr size_t kManyTracks = 64;
template <size_t Count>
struct Tracks {
  Track tracks[Count];
};

// The grid is (tasks, floats, tracks).
template <size_t Count>
__global__ void __launch_bounds__(kThreads)
    keep_kernel(const __grid_constant__ Arguments<Tracks<Count>> arguments) {
  let_next_kernel_start();
  const Track& track = arguments.work.tracks[blockIdx.z];
  if (const int first = (blockIdx.y * kThreads + threadIdx.x) * 4; first < track.width) {
    track.keep(arguments.pass, blockIdx.x, [&](float* to, const float* from) {
      if (arguments.pass.rows > 0) await_inputs();  // only now, since finding the places takes several loads
      store_four(to + first, load_four(from + first));
    });
  }
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_inputs();
}

// The columns of a head's matrix do not depend on one another, so a block keeps 32 of them in registers
// through all tokens. Eight lanes share two columns. As many warps again put the next batch of tokens
// into shared memory meanwhile.
template <Rule Kind>
class DeltaBlock {
  static constexpr bool kScans = Kind == Rule::kScan, kByChannel = Kind == Rule::kDeltaByChannel;
  static constexpr int kSize = kDeltaHeadSize;
  static constexpr int kLanes = 8, kOwnColumns = 2, kOwnFours = kSize / 4 / kLanes;
  static constexpr int kWarpSteps = 4, kBatch = kWarps * kWarpSteps;

  struct alignas(16) Staged {
    float query[kSize], key[kSize], value[kWarp], decays[kByChannel ? kSize : 4];
    DeltaStep step;
    float decay, strength;
  };
  struct Fetched {
    const float* token;
    float4 query, key, decays;
    float value, decay_gate, strength_gate;
    DeltaStep step;
  };

 public:
  static constexpr int kColumns = kThreads / kLanes * kOwnColumns;
  static constexpr int kSharedBytes = 2 * kBatch * sizeof(Staged);
  static_assert(kColumns == kWarp && kSize == 4 * kWarp);

  __device__ __forceinline__ DeltaBlock(const RecurrenceView& pass, const DeltaRule& rule)
      : pass_(pass), rule_(rule), chain_(pass.chains[blockIdx.z]) {}

  __device__ __forceinline__ void run() {
    const bool stages = warp_index() >= kWarps;
    if (!stages) load_state();
    if (stages && !kByChannel) prefetch(rule_.decay_rates + head()), prefetch(rule_.step_biases + head());
    for (int first = 0; first < chain_.steps.count; first += kBatch) {
      Staged* batch = reinterpret_cast<Staged*>(shared_memory()) + first % (2 * kBatch);
      const bool irregular = __syncthreads_or(stages && stage_batch(first, batch));
      if (stages) continue;
      if (irregular) {
        for (int i = 0; i < lesser(kBatch, chain_.steps.count - first); ++i) apply(batch[i]);
        continue;
      }
      // Outputs are put off, so that their shuffles overlap.
      for (int run = 0; run < kBatch; run += kWarpSteps) {
        float2 sums[kWarpSteps];
        NTX_UNROLL for (int i = 0; i < kWarpSteps; ++i) sums[i] = update(batch[run + i]);
        NTX_UNROLL for (int i = 0; i < kWarpSteps; ++i) sums[i] = across_lanes(sums[i]);
        NTX_UNROLL for (int i = 0; i < kWarpSteps; ++i) output(batch[run + i].step.node, sums[i]);
      }
    }
  }

 private:
  static __device__ __forceinline__ int head() { return blockIdx.y; }
  static __device__ __forceinline__ int own_column() { return threadIdx.x / kLanes * kOwnColumns; }
  static __device__ __forceinline__ int own_four(int i) { return 4 * (i * kLanes + lane_index() % kLanes); }
  __device__ __forceinline__ float* place(uint8_t* state, int column, int four) const {
    return rule_.matrix(state, head()) + (blockIdx.x * kColumns + own_column() + column) * kSize +
           own_four(four);
  }

  __device__ __forceinline__ void load_state() {
    for_own([&](float4& own, int column, int four) { own = load_four(place(chain_.state, column, four)); });
  }

  // Returns whether any of the warp's steps is not simply a row of the pass that follows the one before.
  __device__ __forceinline__ bool stage_batch(int first, Staged* batch) const {
    // The warps take turns, so that a few guesses are staged side by side.
    const auto own = [](int i) { return i * kWarps + warp_index() - kWarps; };
    Fetched fetched[kWarpSteps] = {};
    bool irregular = false;
    NTX_UNROLL for (int i = 0; i < kWarpSteps; ++i) {
      DeltaStep& step = fetched[i].step;
      const int index = first + own(i);
      step = pass_.steps[chain_.steps.first + lesser(index, chain_.steps.count - 1)];
      if (index >= chain_.steps.count) step.node = kNoNode;
      if (index == 0 && step.start == DeltaStep::kFromState) step.start = DeltaStep::kGoOn;  // it is loaded
      irregular |= step.node == kNoNode || step.start != DeltaStep::kGoOn || step.save || !step.outputs;
      // Any token will do for an idle step. A branch around its loads would make each step wait for the last.
      fetched[i].token = rule_.track.of(pass_, greater(step.node, 0));
    }
    if (first == 0 && pass_.rows > 0) await_inputs();
    NTX_UNROLL for (int i = 0; i < kWarpSteps; ++i) fetch(fetched[i]);
    float decay_gate = 0, strength_gate = 0;
    NTX_UNROLL for (int i = 0; i < kWarpSteps; ++i) {
      stage(fetched[i], batch[own(i)]);
      // As sums, since an index would move the array out of the registers.
      decay_gate += lane_index() == i ? fetched[i].decay_gate : 0;
      strength_gate += lane_index() == i ? fetched[i].strength_gate : 0;
    }
    if (lane_index() < kWarpSteps) {
      Staged& to = batch[own(lane_index())];
      to.decay = kByChannel ? 1 : rule_.decay(head(), decay_gate);
      to.strength = kScans ? rule_.step(head(), decay_gate) : sigmoid(strength_gate);
    }
    return irregular;
  }

  __device__ __forceinline__ void fetch(Fetched& fetched) const {
    const float* token = fetched.token;
    fetched.query =
        load_four(token + (kScans ? rule_.scan_query(head()) : rule_.query(head())) + 4 * lane_index());
    fetched.key = load_four(token + (kScans ? rule_.scan_key(head()) : rule_.key(head())) + 4 * lane_index());
    fetched.value = token[(kScans ? rule_.scan_value(head()) : rule_.value(head())) + blockIdx.x * kColumns +
                          lane_index()];
    if constexpr (kByChannel) {
      fetched.decays = load_four(token + rule_.channel_decays(head()) + 4 * lane_index());
    } else {
      fetched.decay_gate = token[kScans ? head() : rule_.decay_gate(head())];
    }
    if constexpr (!kScans) fetched.strength_gate = token[rule_.strength_gate(head())];
  }

  __device__ __forceinline__ void stage(const Fetched& from, Staged& to) const {
    if (lane_index() == 0) to.step = from.step;
    if (from.step.node == kNoNode) return;
    const auto inverse_length = [epsilon = rule_.epsilon](float4 four) {
      return kScans ? 1 : rsqrtf(warp_sum(dot(four, four)) + epsilon);
    };
    store_four(to.query + 4 * lane_index(),
               scaled(from.query, inverse_length(from.query) * (kScans ? 1 : rsqrtf(kSize))));
    store_four(to.key + 4 * lane_index(), scaled(from.key, inverse_length(from.key)));
    to.value[lane_index()] = from.value;
    if constexpr (kByChannel) store_four(to.decays + 4 * lane_index(), from.decays);
  }

  template <class Visit>
  __device__ __forceinline__ void for_own(Visit visit) {
    NTX_UNROLL for (int column = 0; column < kOwnColumns; ++column) {
      NTX_UNROLL for (int four = 0; four < kOwnFours; ++four) visit(matrix_[column][four], column, four);
    }
  }

  __device__ __forceinline__ void apply(const Staged& token) {
    const DeltaStep step = token.step;
    if (step.start == DeltaStep::kFromZero) for_own([](float4& own, int, int) { own = {0, 0, 0, 0}; });
    if (step.start == DeltaStep::kFromState) load_state();
    if (step.node != kNoNode) {
      const float2 sums = update(token);
      if (step.outputs) output(step.node, across_lanes(sums));
    }
    if (step.save)
      for_own([&](float4& own, int column, int four) { store_four(place(step.save, column, four), own); });
  }

  // Returns the lane's part of its columns' outputs.
  __device__ __forceinline__ float2 update(const Staged& token) {
    float4 key[kOwnFours], query[kOwnFours];
    NTX_UNROLL for (int four = 0; four < kOwnFours; ++four) key[four] = load_four(token.key + own_four(four)),
                                                            query[four] =
                                                                load_four(token.query + own_four(four));
    const float decay = token.decay;
    float changes[kOwnColumns] = {}, sums[kOwnColumns] = {};
    if constexpr (kByChannel) {
      for_own([&](float4& own, int, int four) {
        const float4 by = load_four(token.decays + own_four(four));
        own = {own.x * by.x, own.y * by.y, own.z * by.z, own.w * by.w};
      });
    }
    if constexpr (!kScans)
      for_own([&](float4& own, int column, int four) { changes[column] += dot(own, key[four]); });
    NTX_UNROLL for (int column = 0; column < kOwnColumns; ++column) {
      changes[column] = token.strength * fmaf(-decay, kScans ? 0 : warp_sum<kLanes>(changes[column]),
                                              token.value[own_column() + column]);
    }
    for_own([&](float4& own, int column, int four) {
      const float4 by = key[four];
      const float change = changes[column];
      own = {fmaf(by.x, change, own.x * decay), fmaf(by.y, change, own.y * decay),
             fmaf(by.z, change, own.z * decay), fmaf(by.w, change, own.w * decay)};
      sums[column] += dot(own, query[four]);
    });
    return {sums[0], sums[1]};
  }

  static __device__ __forceinline__ float2 across_lanes(float2 own) {
    return {warp_sum<kLanes>(own.x), warp_sum<kLanes>(own.y)};
  }

  __device__ __forceinline__ void output(int node, float2 both) const {
    float* out =
        rule_.out + (size_t(node) * rule_.value_heads + head()) * rule_.value_size + blockIdx.x * kColumns;
    if (lane_index() % kLanes == 0) *reinterpret_cast<float2*>(out + own_column()) = both;
  }

  const RecurrenceView& pass_;
  const DeltaRule& rule_;
  const Chain chain_;
  float4 matrix_[kOwnColumns][kOwnFours];
};

// The grid is (columns, value heads, chains).
template <Rule Kind>
__global__ void __launch_bounds__(2 * kThreads, 2)
    delta_kernel(const __grid_constant__ Arguments<DeltaRule> arguments) {
  let_next_kernel_start();
  DeltaBlock<Kind>(arguments.pass, arguments.work).run();
  end_replay(arguments.pass);
}

template <Rule Kind>
void launch_rule(Stream& stream, const RecurrenceView& pass, const DeltaRule& rule) {
  const dim3 grid(rule.value_size / DeltaBlock<Kind>::kColumns, rule.value_heads, pass.chain_count);
  stream.launch(delta_kernel<Kind>, {grid, 2 * kThreads, DeltaBlock<Kind>::kSharedBytes}, {pass, rule});
}

template <size_t Count>
void keep_some(Stream& stream, const RecurrenceView& pass, std::span<const Track> tracks) {
  Arguments<Tracks<Count>> arguments{pass, {}};
  std::ranges::copy(tracks, arguments.work.tracks);
  const int width = std::ranges::max(tracks, {}, &Track::width).width;
  const dim3 grid(pass.chain_count + (pass.has_guesses ? pass.rows : 0), ceil_div(width, 4 * kThreads),
                  unsigned(tracks.size()));
  stream.launch(keep_kernel<Count>, {grid, kThreads}, arguments);
}

}  // namespace

void launch_convolve(Stream& stream, const RecurrenceView& pass, const Convolution& convolution) {
  if (convolution.weights && !convolution.is_plain()) {
    const dim3 grid(pass.rows, ceil_div(convolution.track.width, kThreads));
    return stream.launch(any_convolve_kernel, {grid, kThreads}, {pass, convolution});
  }
  const dim3 grid(pass.rows, ceil_div(convolution.track.width, 4 * kThreads));
  stream.launch(convolution.weights ? convolve_kernel : recall_kernel, {grid, kThreads}, {pass, convolution});
}

void launch_delta_rule(Stream& stream, const RecurrenceView& pass, const DeltaRule& rule) {
  const auto launch = rule.kind == Rule::kDelta  ? launch_rule<Rule::kDelta>
                      : rule.kind == Rule::kScan ? launch_rule<Rule::kScan>
                                                 : launch_rule<Rule::kDeltaByChannel>;
  launch(stream, pass, rule);
}

void launch_keep(Stream& stream, const RecurrenceView& pass, std::span<const Track> tracks) {
  const auto launch =
      tracks.size() <= Keeping::kMostTracks ? keep_some<Keeping::kMostTracks> : keep_some<kManyTracks>;
  for (size_t first = 0; first < tracks.size(); first += kManyTracks)
    launch(stream, pass, tracks.subspan(first, lesser(kManyTracks, tracks.size() - first)));
}

void load_recurrence_kernels() {
  load_kernel(convolve_kernel);
  load_kernel(recall_kernel);
  load_kernel(keep_kernel<Keeping::kMostTracks>);
  load_kernel(keep_kernel<kManyTracks>);
  load_kernel(any_convolve_kernel);
  load_kernel(delta_kernel<Rule::kDelta>);
  load_kernel(delta_kernel<Rule::kDeltaByChannel>);
  load_kernel(delta_kernel<Rule::kScan>);
}

}  // namespace ntx::cuda
