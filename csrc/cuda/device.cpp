#include <cstdlib>

#include "cuda/executor.h"
#include "cuda/few_rows.h"

namespace ntx::cuda {
namespace {

// The first card that CUDA_VISIBLE_DEVICES leaves, which is also every thread's default.
constexpr int kCard = 0;
constexpr size_t kGeForceSharedBytes = kSharedLimit + kKiB;

// Only what an RTX 3090 has, to see how much of a result rests on a newer card.
bool as_geforce() {
  const char* baseline = std::getenv("NTX_CUDA_BASELINE");
  return baseline && *baseline == '1';
}

// A GeForce halves the rate of tensor cores that add halves up in floats, and not that of integers.
bool prefers_bytes(std::string_view card) {
  const char* asked = std::getenv("NTX_CUDA_GEMM");
  if (!asked || !*asked) return as_geforce() || card.find("GeForce") != card.npos;
  const std::string kind = asked;
  if (kind != "int8" && kind != "f16") throw Error("NTX_CUDA_GEMM is int8 or f16, not " + kind + ".");
  return kind == "int8";
}

class CudaDevice final : public Device {
 public:
  CudaDevice() {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver) {
      throw Error("CUDA " + std::to_string(CUDART_VERSION / 1000) +
                  " needs an NVIDIA driver, and there is none or it " +
                  "is too old. Install a current one, or use --device cpu.");
    }
    check(status, "find a GPU");
    check(cudaGetDeviceProperties(&properties_, kCard), "describe the GPU");
    if (properties_.major < 8) {
      throw Error(std::string(properties_.name) +
                  " is too old: the kernels need compute capability 8.0 (the RTX 30 " +
                  "series) or later. Use --device cpu.");
    }
    check(cudaSetDevice(kCard), "open the GPU");
    load_gemv_kernels();
    load_few_rows_kernels();
    load_gemm_kernels();
    load_attention_kernels();
    load_sliced_attention_kernels();
    load_chain_kernels();
    load_by_head_kernels();
    load_kv_move_kernels();
    load_sampling_kernels();
    load_small_kernels();
    load_mixture_kernels();
    load_indexer_kernels();
    load_pooling_kernels();
    load_recurrence_kernels();
    load_rowwise_kernels();
    card_ = {properties_.multiProcessorCount, properties_.sharedMemPerMultiprocessor, kernels_can_overlap()};
    if (as_geforce()) card_ = {card_.multiprocessors, kGeForceSharedBytes, false};
  }

  std::string name() const override { return properties_.name; }
  bool is_host() const override { return false; }

  std::string address() const override {
    char text[32];
    check(cudaDeviceGetPCIBusId(text, sizeof text, kCard), "find the GPU's address");
    return text;
  }

  Capacity capacity() const override {
    Capacity capacity;
    check(cudaMemGetInfo(&capacity.free, &capacity.total), "measure free VRAM");
    return capacity;
  }

  std::unique_ptr<Memory> allocate(size_t bytes) override { return std::make_unique<DeviceMemory>(bytes); }
  std::unique_ptr<Memory> pin(uint8_t* host, size_t bytes) override {
    if (properties_.canUseHostPointerForRegisteredMem) return std::make_unique<Registration>(host, bytes);
    return std::make_unique<AllocatedRange>(host, bytes);
  }
  std::unique_ptr<Memory> allocate_pinned(size_t bytes) override {
    return properties_.canUseHostPointerForRegisteredMem ? nullptr : std::make_unique<HostAllocation>(bytes);
  }
  std::unique_ptr<Queue> create_queue() override { return std::make_unique<Stream>(); }
  std::unique_ptr<Fence> create_fence() override { return std::make_unique<Event>(); }

  size_t scratch_bytes(const Demands& demands) const override {
    return CudaExecutor::scratch_bytes(card_, demands);
  }
  size_t pass_scratch_bytes(const Demands& demands, int rows) const override {
    return gemm_fragment_bytes(rows, demands.widest_input);
  }
  std::unique_ptr<Executor> create_executor(const Demands& demands) override {
    Card card = card_;
    card.prefers_bytes = prefers_bytes(properties_.name);
    return std::make_unique<CudaExecutor>(*this, card, demands);
  }

 private:
  cudaDeviceProp properties_{};
  Card card_;
};

}  // namespace

int shared_memory_percent() {
  if (!as_geforce()) return 100;
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, kCard), "describe the GPU");
  // The driver rounds up to a size that the card has.
  return int(100 * kGeForceSharedBytes / properties.sharedMemPerMultiprocessor);
}

}  // namespace ntx::cuda

// The caller owns the result.
extern "C" __attribute__((visibility("default"))) ntx::Device* ntx_open_cuda() {
  return new ntx::cuda::CudaDevice();
}
