// Writes rows of activations as the GEMM kernels read them.
#include "cuda/gemm_bytes.cuh"

namespace ntx::cuda {
namespace {

using namespace gemm;

constexpr int kMostThreads = 1024;

struct Arguments {
  InputView input;
  GemmInput out;
};

// Each takes 16 values of a token, from `first` on in the step.
__device__ __forceinline__ void write_halves(uint8_t* step, int token, int first, const float (&values)[16]) {
  if (!step) return;
  const auto pair = [&](int i) { return pack_halves(values[i], values[i + 1]); };
  uint4* to = reinterpret_cast<uint4*>(step) + first % kGroup / 8 * kWarp + token * 4 + first / kGroup;
  to[0] = {pair(0), pair(2), pair(4), pair(6)};
  to[kWarp] = {pair(8), pair(10), pair(12), pair(14)};
}

__device__ __forceinline__ void write_bytes(uint8_t* step, int token, int first, const float (&values)[16]) {
  float peak = 0, fault = 0, sum = 0;
  NTX_UNROLL for (int i = 0; i < 16; ++i) peak = fmaxf(peak, fabsf(values[i])),
                                          fault = fmaf(values[i], 0, fault);
  const float scale = fmaxf(warp_max<2>(peak), 1e-30f) / 127 + warp_sum<2>(fault), inverse = 1 / scale;
  uint32_t words[4] = {};
  NTX_UNROLL for (int i = 0; i < 16; ++i) {
    const float raised = fmaf(values[i], inverse, Bytes::kRaised);
    words[i / 4] |= (bits_as<uint32_t>(raised) & 0xff) << i % 4 * 8;
    sum += raised - Bytes::kRaised;
  }
  const float other_sum = __shfl_xor_sync(kAllLanes, sum, 1);
  if (!step) return;
  const int group = first / kGroup, half = first / 16 % 2;
  uint32_t* to =
      reinterpret_cast<uint32_t*>(step) + (group / 2 * kWarp + token * 4) * 4 + group % 2 * 2 + half;
  NTX_UNROLL for (int lane = 0; lane < 4; ++lane) to[4 * lane] = words[lane];
  if (half) return;
  reinterpret_cast<float*>(step + Bytes::kScalesAt)[token * 4 + group] = scale;
  reinterpret_cast<uint32_t*>(step + Bytes::kSumsAt)[token * 4 + group] =
      pack_halves(sum * scale, other_sum * scale);
}

// A row is scaled to the middle of the range of halves, which its values or
// their sums could otherwise leave.
template <class Arithmetic>
__global__ void __launch_bounds__(kMostThreads) input_kernel(const Arguments arguments) {
  let_next_kernel_start();
  const InputView& input = arguments.input;
  const int token = blockIdx.x;
  if (input.norm && token == 0) prefetch_all(input.norm, input.width * sizeof(float));
  await_inputs();
  float values[16], peak = 0, squares = 0;
  for (int first = 16 * threadIdx.x; first < input.width; first += 16 * blockDim.x) {
    squares += load_inputs(input, token, first, values);
    NTX_UNROLL for (int i = 0; i < 16; ++i) peak = fmaxf(peak, fabsf(values[i]));
  }
  float2* by_warp = reinterpret_cast<float2*>(shared_memory());
  const float2 own = {warp_max(peak), warp_sum(squares)};
  if (lane_index() == 0) by_warp[warp_index()] = own;
  __syncthreads();
  const float2 other = lane_index() < int(blockDim.x / kWarp) ? by_warp[lane_index()] : float2{0, 0};
  const float unit = fmaxf(warp_max(other.x) * 0x1p-10f, 1e-30f), inverse = 1 / unit;
  squares = warp_sum(other.y);
  if (threadIdx.x == 0) {
    arguments.out.scales[token] =
        input.norm ? unit * inverse_rms(squares, input.width, input.norm_epsilon) : unit;
  }

  const int steps = ceil_div(input.width, kDepth);
  const bool still_loaded = input.width <= 16 * int(blockDim.x);
  uint8_t* octet =
      arguments.out.fragments + size_t(fragment_index(token / kOctet, 0, steps)) * Arithmetic::kOctetBytes;
  // A warp's lanes stay together, with or without anything to write.
  for (int first = 16 * threadIdx.x; first - 16 * lane_index() < steps * kDepth; first += 16 * blockDim.x) {
    const bool inside = first < input.width;
    if (inside && !still_loaded) load_inputs(input, token, first, values);
    NTX_UNROLL for (int i = 0; i < 16; ++i) values[i] = inside ? values[i] * inverse : 0;
    uint8_t* step =
        first < steps * kDepth ? octet + first / kDepth * kMaxOctets * Arithmetic::kOctetBytes : nullptr;
    if constexpr (std::is_same_v<Arithmetic, Bytes>) {
      write_bytes(step, token % kOctet, first % kDepth, values);
    } else {
      write_halves(step, token % kOctet, first % kDepth, values);
    }
  }
}

}  // namespace

size_t gemm_fragment_bytes(int rows, int width) {
  static_assert(Bytes::kOctetBytes <= Halves::kOctetBytes);
  return size_t(round_up(rows, kMaxOctets * kOctet)) * round_up(width, kDepth) * 2;
}

void launch_gemm_input(Stream& stream, const InputView& input, const GemmInput& out) {
  const int threads = lesser(kMostThreads, round_up(input.width / 16, kWarp));
  stream.launch(out.bytes ? input_kernel<Bytes> : input_kernel<Halves>,
                {dim3(input.rows), threads, kWarp * sizeof(float2)}, {input, out});
}

void load_gemm_input_kernels() {
  load_kernel(input_kernel<Halves>);
  load_kernel(input_kernel<Bytes>);
}

}  // namespace ntx::cuda
