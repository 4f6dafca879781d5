// The kernels around the layers, and those that pass rows to the CPU and back.
#include <algorithm>

#include "cuda/flags.cuh"
#include "quant/group.h"

namespace ntx::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWideThreads = 1024;

struct TransferArguments {
  Transfer transfers[kMaxTransfers];
  Flag flag;

  explicit TransferArguments(std::span<const Transfer> list, Flag flag = {}) : transfers{}, flag(flag) {
    require(list.size() <= kMaxTransfers, "too many transfers for one launch");
    std::copy(list.begin(), list.end(), transfers);
  }
};

__global__ void fetch_kernel(const __grid_constant__ TransferArguments arguments) {
  begin_kernel();
  const Transfer& transfer = arguments.transfers[blockIdx.y];
  const size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (16 * i < transfer.bytes)
    static_cast<uint4*>(transfer.to)[i] = __ldcv(static_cast<const uint4*>(transfer.from) + i);
}

__global__ void __launch_bounds__(kWideThreads) post_kernel(const TransferArguments arguments) {
  begin_kernel();
  NTX_UNROLL for (int index = 0; index < kMaxTransfers; ++index)
      copy_share(arguments.transfers[index], threadIdx.x, blockDim.x);
  raise_flag(arguments.flag);
}

struct EmbedArguments {
  const uint8_t* const* rows;
  WeightType type;
  int width;
  float scale;
  float* out;
};

__global__ void embed_kernel(const EmbedArguments arguments) {
  begin_kernel();
  const uint8_t* row = arguments.rows[blockIdx.x];
  float* out = arguments.out + size_t(blockIdx.x) * arguments.width;
  with_format(arguments.type, [&]<class F>(F) {
    if constexpr (F::kQuantized) {
      for (int group = threadIdx.x; group < arguments.width / kGroup; group += kThreads) {
        dequantize_group<F>(row, group, arguments.width, out);
      }
    } else {
      for (int i = threadIdx.x; i < arguments.width; i += kThreads) out[i] = F::value(row + i * F::kBytes);
    }
  });
  if (arguments.scale == 1) return;
  __syncthreads();
  for (int i = threadIdx.x; i < arguments.width; i += kThreads) out[i] *= arguments.scale;
}

// It lets no kernel start early, so that it delays their reading of weights too.
__global__ void delay_kernel(const uint64_t duration) {
  await_inputs();
  for (const uint64_t start = nanoseconds(); nanoseconds() - start < duration;) {
  }
}

struct SendArguments {
  InputView input;
  Mailbox mailbox;
};

__global__ void __launch_bounds__(kWideThreads) send_kernel(const SendArguments arguments) {
  begin_kernel();
  const InputView& input = arguments.input;
  const int row_units = input.width / 4, units = input.rows * row_units;
  float4* to = reinterpret_cast<float4*>(arguments.mailbox.input);
  for (int i = threadIdx.x; i < units; i += kWideThreads) {
    const size_t from = input.chosen ? size_t(input.chosen[i / row_units]) * row_units + i % row_units : i;
    to[i] = reinterpret_cast<const float4*>(input.values)[from];
    if (input.up) to[units + i] = reinterpret_cast<const float4*>(input.up)[from];
  }
  raise_flag({arguments.mailbox.sent, arguments.mailbox.ticket});
}

struct AwaitArguments {
  Flag flag;
  Patience patience;
};

// One thread polls, since each look is a read over the link that weights are using.
__global__ void await_kernel(const AwaitArguments arguments) {
  begin_kernel();
  await_flag(arguments.flag, arguments.patience);
}

struct ReceiveArguments {
  ProductList list;
  const float* outputs;
};

__global__ void receive_kernel(const ReceiveArguments arguments) {
  begin_kernel();
  static_assert(kThreads == Mailbox::kOutputAlignment);
  const ProductList::Share share = arguments.list.find(blockIdx.x);
  const Product& product = share.product;
  const int row = share.block * kThreads + threadIdx.x, token = blockIdx.y;
  if (row >= product.rows) return;
  const float value =
      __ldcv(arguments.outputs + (size_t(token) * gridDim.x + blockIdx.x) * kThreads + threadIdx.x);
  write_output(product, product.out + size_t(token) * product.out_stride + row,
               fmaf(value, product.scale, product.bias ? product.bias[row] : 0));
}

}  // namespace

void launch_await(Stream& stream, Flag flag, const Patience& patience) {
  stream.launch(await_kernel, {dim3(1), 1}, {flag, patience});
}

void launch_post(Stream& stream, std::span<const Transfer> transfers, Flag flag) {
  stream.launch(post_kernel, {dim3(1), kWideThreads}, TransferArguments(transfers, flag));
}

void launch_fetch(Stream& stream, std::span<const Transfer> transfers) {
  const size_t most = std::ranges::max(transfers, {}, &Transfer::bytes).bytes;
  if (most == 0) return;
  const dim3 grid(unsigned(ceil_div(most, 16 * kThreads)), unsigned(transfers.size()));
  stream.launch(fetch_kernel, {grid, kThreads}, TransferArguments(transfers));
}

void launch_embed(Stream& stream, const PassView& pass, WeightType type, int width, float scale, float* out) {
  stream.launch(embed_kernel, {dim3(pass.row_count), kThreads}, {pass.embeddings, type, width, scale, out});
}

void launch_delay(Stream& stream, std::chrono::microseconds duration) {
  stream.launch(delay_kernel, {dim3(1), 1}, uint64_t(std::chrono::nanoseconds(duration).count()));
}

void launch_send(Stream& stream, const InputView& input, const Mailbox& mailbox) {
  stream.launch(send_kernel, {dim3(1), kWideThreads}, {input, mailbox});
}

void launch_receive(Stream& stream, int rows, const Mailbox& mailbox, std::span<const Product> products) {
  const ProductList list =
      list_products(products, [](const Product& each) { return ceil_div(each.rows, kThreads); });
  stream.launch(receive_kernel, {dim3(list.blocks(), rows), kThreads}, {list, mailbox.outputs});
}

bool kernels_can_overlap() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, fetch_kernel), "describe a kernel");
  return attributes.ptxVersion >= 90;
}

void load_small_kernels() {
  load_kernel(fetch_kernel);
  load_kernel(post_kernel);
  load_kernel(embed_kernel);
  load_kernel(delay_kernel);
  load_kernel(send_kernel);
  load_kernel(await_kernel);
  load_kernel(receive_kernel);
}

}  // namespace ntx::cuda
