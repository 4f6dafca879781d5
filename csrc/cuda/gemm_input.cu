// Writes rows of activations as the GEMM kernels read them.
#include "cuda/gemm_input.cuh"

namespace ntx::cuda {
namespace {

using namespace gemm;

constexpr int kMostThreads = 1024;

struct Arguments {
  InputView input;
  GemmInput out;
};

template <class Arithmetic>
__global__ void __launch_bounds__(kMostThreads) input_kernel(const Arguments arguments) {
  let_next_kernel_start();
  const InputView& input = arguments.input;
  const int token = blockIdx.x;
  if (input.norm && token == 0) prefetch_all(input.norm, input.width * sizeof(float));
  await_inputs();
  const int steps = ceil_div(input.width, kDepth);
  const float scale =
      write_row<Arithmetic, 1>(input, token, reinterpret_cast<float2*>(shared_memory()), [&](int step) {
        const size_t index = fragment_index(token / kOctet, step, steps);
        return StepPlace{arguments.out.fragments + index * Arithmetic::kOctetBytes, token % kOctet};
      });
  if (threadIdx.x == 0) arguments.out.scales[token] = scale;
}

}  // namespace

size_t gemm_fragment_bytes(int rows, int width) {
  static_assert(Bytes::kOctetBytes <= Halves::kOctetBytes);
  return size_t(round_up(rows, kMaxOctets * kOctet)) * round_up(width, kDepth) * 2;
}

void launch_gemm_input(Stream& stream, const InputView& input, const GemmInput& out) {
  const int threads = lesser(kMostThreads, round_up(input.width / kLaneValues, kWarp));
  stream.launch(out.bytes ? input_kernel<Bytes> : input_kernel<Halves>,
                {dim3(input.rows), threads, size_t(span_notes_bytes(input.width))}, {input, out});
}

void load_gemm_input_kernels() {
  load_kernel(input_kernel<Halves>);
  load_kernel(input_kernel<Bytes>);
}

}  // namespace ntx::cuda
