// Moving keys and values: to the device for one layer, between slots, and between RAM and VRAM for good.
#include <algorithm>

#include "cuda/block.cuh"

namespace ntx::cuda {
namespace {

constexpr int kThreads = 256;

struct StageArguments {
  const uint8_t* const* pages;
  size_t offset, units;
  uint8_t* staging;
};

// A block for each page.
__global__ void stage_kernel(const StageArguments arguments) {
  begin_kernel();
  const uint4* from = reinterpret_cast<const uint4*>(arguments.pages[blockIdx.x] + arguments.offset);
  uint4* to = reinterpret_cast<uint4*>(arguments.staging) + blockIdx.x * arguments.units;
  for (size_t i = threadIdx.x; i < arguments.units; i += kThreads) to[i] = from[i];
}

struct MoveArguments {
  static constexpr int kMost = 128;
  KvShape shape;
  int count;
  SlotMove moves[kMost];
};

// A thread has the same element of every slot, so the moves happen in order without a barrier.
__global__ void move_kernel(const __grid_constant__ MoveArguments arguments) {
  begin_kernel();
  for (int i = 0; i < arguments.count; ++i)
    arguments.moves[i].apply(arguments.shape, blockIdx.x, threadIdx.x);
}

// Unlike copies, this needs no third place, and it keeps both directions of the link busy.
__global__ void exchange_kernel(const Exchange exchange) {
  begin_kernel();
  uint4 *first = reinterpret_cast<uint4*>(exchange.first),
        *second = reinterpret_cast<uint4*>(exchange.second);
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; 16 * i < exchange.bytes; i += gridDim.x * kThreads) {
    const uint4 one = __ldcv(first + i), other = __ldcv(second + i);
    first[i] = other, second[i] = one;
  }
}

}  // namespace

void launch_stage_kv(Stream& stream, const AttentionPlan& plan, const Attention& attention) {
  stream.launch(stage_kernel, {dim3(plan.staged_count), kThreads},
                {plan.staged, attention.layer_offset, attention.shape.layer_bytes() / 16, attention.staging});
}

void launch_move_slots(Stream& stream, const KvShape& shape, int layers, std::span<const SlotMove> moves) {
  while (!moves.empty()) {
    MoveArguments arguments{shape, int(lesser<size_t>(moves.size(), MoveArguments::kMost)), {}};
    std::copy_n(moves.begin(), arguments.count, arguments.moves);
    stream.launch(move_kernel, {dim3(layers * shape.tiles()), shape.head_size}, arguments);
    moves = moves.subspan(arguments.count);
  }
}

void launch_exchange(Stream& stream, const Exchange& exchange) {
  // With more reads under way, the writes queue behind them, and the two directions take turns.
  constexpr int kMostBlocks = 40;
  const size_t blocks = lesser<size_t>(kMostBlocks, ceil_div(exchange.bytes, 16 * kThreads));
  stream.launch(exchange_kernel, {dim3(unsigned(blocks)), kThreads}, exchange);
}

void load_kv_move_kernels() {
  load_kernel(stage_kernel);
  load_kernel(move_kernel);
  load_kernel(exchange_kernel);
}

}  // namespace ntx::cuda
