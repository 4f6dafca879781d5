// Picks whose experts are in RAM, in a pass that the host does not steer. See MissCut.
#include <algorithm>

#include "cuda/expert_kernels.h"
#include "cuda/flags.cuh"
#include "cuda/picker.cuh"

namespace ntx::cuda {
namespace {

constexpr int kDealThreads = kMostPickedPlaces, kPickingWarps = 4;
constexpr int kPullThreads = 256, kPullBlocks = 64, kPullDepth = 2;
constexpr int kTakeThreads = 1024;
constexpr uint64_t kPromisePatience = 1'000'000;  // nanoseconds

struct DealArguments {
  Picking picking;
  MissWork misses;
  Transfer transfers[kMaxTransfers];
  int rows;
};

// For each place, in shared memory.
struct Place {
  int expert;  // or kHit
  int first;   // of the places with this expert
  bool promised;
};
constexpr int kHit = -1;

// Room for so many bytes, wherever in a line they start.
NTX_INLINE uint32_t lined_bytes(uint32_t bytes) {
  return bytes > 0 ? round_up(bytes, Pull::kLine) + Pull::kLine : 0;
}

__device__ __forceinline__ void deal_place(const MissWork& misses, const Place* places, int count, int place,
                                           ListedExpert own) {
  int missed = 0, earlier = 0, distinct = 0, first_miss = count;
  uint32_t promised_places = 0;
  for (int other = count - 1; other >= 0; --other) {
    promised_places = promised_places << 1 | places[other].promised;
    if (places[other].expert == kHit) continue;
    ++missed, first_miss = other;
    distinct += places[other].first == other;
    earlier += places[other].first == other && other < places[place].first;
  }
  Deal deal{misses.terms->first_ticket + misses.layer,
            misses.terms->shares[MissTerms::bucket(missed)],
            0,
            first_miss,
            {},
            promised_places};
  size_t stride = 0;
  int rows[kExpertParts];
  NTX_UNROLL for (int part = 0; part < kExpertParts; ++part) {
    rows[part] = MissCut::rows(part, own.rows[part], deal.share);
    deal.bytes[part] = rows[part] * misses.row_bytes[part];
    stride += lined_bytes(deal.bytes[part]);
  }
  deal.pulls = stride > 0 ? int(lesser<size_t>(distinct, misses.transit_bytes / stride)) : 0;
  if (place == 0) *misses.deal = deal;
  uint8_t* to = misses.transit + earlier * stride;
  NTX_UNROLL for (int part = 0; part < kExpertParts; ++part) {
    if (own.in_ram) own.rows[part] = rows[part];
    if (!own.in_ram || earlier >= deal.pulls) continue;
    const uint8_t* from = own.weights[part];
    uint8_t* copy = to + reinterpret_cast<uintptr_t>(from) % Pull::kLine;
    if (places[place].first == place)
      misses.pulls[earlier].from[part] = from, misses.pulls[earlier].to[part] = copy;
    own.weights[part] = copy;
    to += lined_bytes(deal.bytes[part]);
  }
  misses.dealt[place] = own;
}

// Returns whether the expert is one of those promised, and if so makes it a hit.
__device__ __forceinline__ bool take_promise(const Promises& promises, const uint32_t* seen, int expert,
                                             ListedExpert& own) {
  NTX_UNROLL for (int promise = 0; promise < Promises::kMost; ++promise) {
    if (seen[promise] != Promises::word(expert)) continue;
    const uint8_t* first = own.weights[kGate];
    NTX_UNROLL for (int part = 0; part < kExpertParts; ++part) {
      own.weights[part] = promises.place(promise, first) + (own.weights[part] - first);
    }
    own.in_ram = false;
    return true;
  }
  return false;
}

// By one thread. If the copies do not come, the experts are read where they lie.
__device__ __forceinline__ void await_promised(const MissWork& misses, const Deal& deal) {
  const uint64_t start = nanoseconds();
  do {
    if (load_from_host(misses.promises.arrived) == deal.ticket) return;
  } while (nanoseconds() - start < kPromisePatience);
  for (int place = 0; place < misses.active; ++place) {
    if (!(deal.promised_places >> place & 1)) continue;
    for (int part = 0; part < kExpertParts; ++part)
      misses.dealt[place].weights[part] = misses.experts[misses.picks[place].expert].weights[part];
  }
}

// The CPU hears of the picks first, since its part takes longest to start.
__global__ void __launch_bounds__(kDealThreads) deal_kernel(const __grid_constant__ DealArguments arguments) {
  let_next_kernel_start();
  const MissWork& misses = arguments.misses;
  const uint32_t ticket = misses.terms->first_ticket + misses.layer;
  prefetch_all(misses.experts, arguments.picking.experts * sizeof(ListedExpert));
  const int promise = kDealThreads - 1 - threadIdx.x;
  const bool reads_promise = misses.promises.made && promise < Promises::kMost;
  const uint32_t promised = reads_promise ? load_from_host(misses.promises.made + promise) : 0;
  await_inputs();
  if (reads_promise) misses.promises.seen[promise] = promised;
  const auto post = [&](const Transfer& transfer, int thread, int threads) {
    if (misses.posted) copy_share(transfer, thread, threads);
  };
  if (warp_index() < kPickingWarps) {
    for (int row = warp_index(); row < arguments.rows; row += kPickingWarps) {
      Picker(arguments.picking).run(row);
      __syncwarp();
    }
  } else {
    NTX_UNROLL for (int index = 1; index < kMaxTransfers; ++index)
        post(arguments.transfers[index], threadIdx.x - kPickingWarps * kWarp,
             kDealThreads - kPickingWarps * kWarp);
  }
  __syncthreads();
  uint32_t* seen = reinterpret_cast<uint32_t*>(shared_memory());
  if (promise < Promises::kMost) seen[promise] = promised;
  post(arguments.transfers[0], threadIdx.x, kDealThreads);
  if (misses.posted) raise_flag({misses.posted, ticket});
  Place* places = reinterpret_cast<Place*>(seen + Promises::kMost);
  const int count = arguments.rows * misses.active, place = threadIdx.x;
  ListedExpert own{};
  if (place < count) {
    const int expert = arguments.picking.picks[place].expert;
    own = misses.experts[expert];
    places[place].promised = misses.promises.made && take_promise(misses.promises, seen, expert, own);
    places[place].expert = own.in_ram ? expert : kHit;
  }
  __syncthreads();
  if (place < count) {
    int first = 0;
    while (places[first].expert != places[place].expert) ++first;
    places[place].first = first;
  }
  __syncthreads();
  if (place < count) deal_place(misses, places, count, place, own);
}

__global__ void __launch_bounds__(kPullThreads) pull_kernel(const __grid_constant__ MissWork misses) {
  begin_kernel();
  const Deal deal = *misses.deal;
  const uint64_t start = nanoseconds();
  const unsigned step = gridDim.x * kPullThreads;
  const unsigned up = lined_bytes(deal.bytes[kGate]) / 16, down = up + lined_bytes(deal.bytes[kUp]) / 16,
                 units = down + lined_bytes(deal.bytes[kDown]) / 16, total = deal.pulls * units;
  for (unsigned first = blockIdx.x * kPullThreads + threadIdx.x; first < total; first += kPullDepth * step) {
    uint4 values[kPullDepth];
    uint8_t* targets[kPullDepth] = {};
    NTX_UNROLL for (int i = 0; i < kPullDepth; ++i) {
      const unsigned at = first + i * step, unit = at % units;
      if (at >= total) continue;
      const Pull& pull = misses.pulls[at / units];
      const int part = (unit >= up) + (unit >= down);
      const int skew = reinterpret_cast<uintptr_t>(pull.from[part]) % Pull::kLine;
      const int offset = 16 * (unit - (part == kDown ? down : part == kUp ? up : 0)) - skew;
      if (offset < 0 || offset >= int(misses.deal->bytes[part])) continue;
      values[i] = __ldcv(reinterpret_cast<const uint4*>(pull.from[part] + offset));
      targets[i] = pull.to[part] + offset;
    }
    NTX_UNROLL for (int i = 0; i < kPullDepth; ++i) {
      if (targets[i]) *reinterpret_cast<uint4*>(targets[i]) = values[i];
    }
  }
  if (deal.promised_places != 0 && blockIdx.x + threadIdx.x == 0) await_promised(misses, deal);
  if (misses.link_pace == 0 || threadIdx.x > 0) return;
  while (float(nanoseconds() - start) < 16e9f * float(total) / misses.link_pace) {
  }
}

struct TakeArguments {
  MissWork misses;
  Patience patience;
  float* outputs[kExpertParts];
  int widths[kExpertParts];
};

// It runs beside gate and up, whose rows are others, and which do not let it start before the deal is there.
__global__ void __launch_bounds__(kTakeThreads) take_kernel(const __grid_constant__ TakeArguments arguments) {
  let_next_kernel_start();
  const MissWork& misses = arguments.misses;
  const int place = blockIdx.x;
  const ListedExpert& own = misses.dealt[place];
  const Deal deal = *misses.deal;
  if (!own.in_ram) return await_inputs();
  // With nothing to wait for, the CPU counts as early.
  const Flag served{misses.served, deal.ticket};
  if (threadIdx.x == 0 && deal.share < MissCut::kWhole && load_from_host(served.word) != served.ticket) {
    await_inputs();  // each look at the flag holds up the loads of gate and up on this multiprocessor
    if (await_flag(served, arguments.patience) && place == deal.first_miss) *misses.late = 1;
  }
  __syncthreads();
  int ends[kExpertParts], end = 0;
  NTX_UNROLL for (int part = 0; part < kExpertParts; ++part) {
    // Gate and up are of use only to rows of down.
    if (part == kDown || own.rows[kDown] > 0) end += (arguments.widths[part] - own.rows[part]) / 4;
    ends[part] = end;
  }
  for (int i = threadIdx.x; i < end; i += kTakeThreads) {
    const int part = (i >= ends[kGate]) + (i >= ends[kUp]);
    const int left = (part == kDown ? end : part == kUp ? ends[kUp] : ends[kGate]) - i;
    const size_t at = size_t(place + 1) * arguments.widths[part] / 4 - left;
    reinterpret_cast<uint4*>(arguments.outputs[part])[at] =
        __ldcv(reinterpret_cast<const uint4*>(misses.cpu_outputs[part]) + at);
  }
  await_inputs();
}

}  // namespace

void launch_deal(Stream& stream, int rows, const Picking& picking, const MissWork& misses,
                 std::span<const Transfer> transfers) {
  require(transfers.size() <= kMaxTransfers && rows * misses.active <= kDealThreads, "too much for one deal");
  require(!misses.promises.made || (misses.posted && rows * misses.active <= Promises::kMostPicks),
          "too many picks for promises");
  DealArguments arguments{picking, misses, {}, rows};
  std::ranges::copy(transfers, arguments.transfers);
  const size_t shared_bytes =
      greater(lesser(rows, kPickingWarps) * Picker::shared_bytes(picking),
              Promises::kMost * sizeof(uint32_t) + rows * misses.active * sizeof(Place));
  stream.launch(deal_kernel, {dim3(1), kDealThreads, shared_bytes}, arguments);
}

void launch_pull(Stream& stream, const Card& card, const MissWork& misses) {
  stream.launch(pull_kernel, {dim3(lesser(kPullBlocks, card.multiprocessors)), kPullThreads}, misses);
}

void launch_take_served(Stream& stream, int places, const ExpertWork& work, const MissWork& misses,
                        const Patience& patience) {
  stream.launch(take_kernel, {dim3(places), kTakeThreads},
                {misses,
                 patience,
                 {work.outputs[kGate], work.outputs[kUp], work.outputs[kDown]},
                 {work.ffn_width, work.activation.is_gated() ? work.ffn_width : 0, work.width}});
}

void load_miss_kernels() {
  load_kernel(deal_kernel);
  load_kernel(pull_kernel);
  load_kernel(take_kernel);
}

}  // namespace ntx::cuda
