#include "cpu/device.h"

#include <sys/mman.h>

#include <cstring>

#include "core/error.h"
#include "core/host_memory.h"
#include "cpu/executor.h"

namespace ntx::cpu {
namespace {

class ImmediateFence final : public Fence {
 public:
  void wait_on_host() override {}
};

// Keeps weights out of swap as far as the memlock limit allows. Unmapping the memory ends the lock.
class Lock final : public Memory {
 public:
  Lock(uint8_t* host, size_t bytes) {
    data_ = host;
    size_ = bytes;
    if (mlock2(host, bytes, MLOCK_ONFAULT) == 0) return;
    const bool refused =
        errno == ENOMEM || errno == EPERM || errno == EAGAIN || errno == ENOSYS || errno == EINVAL;
    if (!refused) throw system_failure("mlock");
  }
};

class CpuDevice : public Device {
 public:
  CpuDevice(int threads, const Kernels& kernels) : pool_(threads), kernels_(kernels) {}

  std::string name() const override { return std::string("CPU (") + kernels_.name + ")"; }
  std::string address() const override { return ""; }
  bool is_host() const override { return true; }
  Capacity capacity() const override { return {}; }

  std::unique_ptr<Memory> allocate(size_t bytes) override { return std::make_unique<HostMemory>(bytes); }
  std::unique_ptr<Memory> pin(uint8_t* host, size_t bytes) override {
    return std::make_unique<Lock>(host, bytes);
  }
  std::unique_ptr<Queue> create_queue() override { return std::make_unique<ImmediateQueue>(); }
  std::unique_ptr<Fence> create_fence() override { return std::make_unique<ImmediateFence>(); }

  size_t scratch_bytes(const Demands& demands) const override {
    for (const KvShape& shape : demands.groups) {
      if (shape.head_size <= kMaxHeadSize) continue;
      throw Error("Attention heads of " + std::to_string(shape.head_size) + " values are past the limit of " +
                  std::to_string(kMaxHeadSize) + ".");
    }
    return Multiplier::bytes(demands.widest_input, demands.max_rows, pool_.size()) +
           sizeof(float) * demands.max_rows * demands.widest_head;
  }
  std::unique_ptr<Executor> create_executor(const Demands& demands) override {
    scratch_bytes(demands);
    return std::make_unique<CpuExecutor>(demands, pool_, demands.exact ? exact_kernels(kernels_) : kernels_);
  }

 private:
  ThreadPool pool_;
  const Kernels& kernels_;
};

// Like a GPU, it needs room for a product's input only while a pass has the rows, and holds that as halves.
class ImaginedCard final : public CpuDevice {
 public:
  ImaginedCard() : CpuDevice(1, kReferenceKernels) {}

  size_t scratch_bytes(const Demands& demands) const override {
    constexpr size_t kPartialSums = 24 * kMiB;
    Demands of_one_row = demands;
    of_one_row.max_rows = 1;
    return CpuDevice::scratch_bytes(of_one_row) + kPartialSums;
  }
  size_t pass_scratch_bytes(const Demands& demands, int rows) const override {
    return sizeof(uint16_t) * rows * demands.widest_input;
  }
};

}  // namespace

void ImmediateQueue::copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

const Kernels& exact_kernels(const Kernels& kernels) {
  return &kernels == &kAvx512Kernels ? kExactAvx512Kernels
         : &kernels == &kAvx2Kernels ? kExactAvx2Kernels
                                     : kernels;
}

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
  // Every CPU with AVX2 has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    usable.push_back(&kAvx512Kernels);
  }
  if (avx2) usable.push_back(&kAvx2Kernels);
  usable.push_back(&kReferenceKernels);
  return usable;
}

std::shared_ptr<Device> imagine_card() { return std::make_shared<ImaginedCard>(); }

std::shared_ptr<Device> open_device(int threads, const std::string& kernels) {
  require(threads >= 1, "a CPU device needs a thread");
  std::string names;
  for (const Kernels* usable : usable_kernels()) {
    if (kernels.empty() || kernels == usable->name) return std::make_shared<CpuDevice>(threads, *usable);
    names += std::string(names.empty() ? "" : ", ") + usable->name;
  }
  throw Error("This CPU cannot run the '" + kernels + "' kernels. It can run: " + names + ".");
}

}  // namespace ntx::cpu
