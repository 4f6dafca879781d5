// Owners of CUDA's memory, events and streams.
#pragma once

#include "core/backend.h"
#include "cuda/check.h"

namespace ntx::cuda {

class DeviceMemory final : public Memory {
 public:
  explicit DeviceMemory(size_t bytes);

 private:
  struct Free {
    void operator()(void* address) const { report(cudaFree(address), "free VRAM"); }
  };
  std::unique_ptr<void, Free> allocation_;
};

class Registration final : public Memory {
 public:
  Registration(uint8_t* host, size_t bytes);
  ~Registration() override { report(cudaHostUnregister(data_), "unpin RAM"); }
};

// Under WSL2, registered RAM has another address on the GPU. Only what CUDA allocates keeps its own.
class HostAllocation final : public Memory {
 public:
  explicit HostAllocation(size_t bytes);

 private:
  struct Free {
    void operator()(void* address) const { report(cudaFreeHost(address), "free pinned RAM"); }
  };
  std::unique_ptr<void, Free> allocation_;
};

// A part of a HostAllocation. Any other range is refused.
class AllocatedRange final : public Memory {
 public:
  AllocatedRange(uint8_t* host, size_t bytes);
};

// Waiting for it on the host sleeps, which leaves the core to CPU kernels.
class Event final : public Fence {
 public:
  explicit Event(bool timed = false) {
    check(cudaEventCreateWithFlags(&event_, timed ? 0 : cudaEventDisableTiming | cudaEventBlockingSync),
          "create an event");
  }
  ~Event() override { report(cudaEventDestroy(event_), "destroy an event"); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void wait_on_host() override { check(cudaEventSynchronize(event_), "finish its work"); }
  cudaEvent_t get() const { return event_; }

 private:
  cudaEvent_t event_ = nullptr;
};

struct LaunchShape {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
};

class Stream final : public Queue {
 public:
  // With `overlap`, a kernel may start before the one ahead of it ends. See await_inputs().
  explicit Stream(bool overlap = false) : overlap_(overlap) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
  }
  ~Stream() override { report(cudaStreamDestroy(stream_), "destroy a stream"); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  void copy(void* to, const void* from, size_t bytes) override;
  void delay(std::chrono::microseconds duration) override;
  void signal(Fence& fence) override;
  void wait(Fence& fence) override;
  void synchronize() override;
  Stamp stamp() override;

  template <class Arguments>
  void launch(void (*kernel)(Arguments), const LaunchShape& shape, const Arguments& arguments) {
    cudaLaunchAttribute overlapped{};
    overlapped.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlapped.val.programmaticStreamSerializationAllowed = 1;
    // Only behind another kernel: weights are read early, and a fence may be what guards them.
    const unsigned attributes = overlap_ && after_kernel_ ? 1 : 0;
    const cudaLaunchConfig_t config{shape.blocks, dim3(shape.threads), shape.shared_bytes,
                                    stream_,      &overlapped,         attributes};
    check(cudaLaunchKernelEx(&config, kernel, arguments), "launch a kernel");
    after_kernel_ = true;
  }

  // The next kernel starts only when all before it have ended.
  void stop_overlap() { after_kernel_ = false; }
  // For work that is put on the stream behind this class's back.
  cudaStream_t get() {
    after_kernel_ = false;
    return stream_;
  }

 private:
  bool overlap_;
  cudaStream_t stream_ = nullptr;
  bool after_kernel_ = false;
};

// A recording of the kernels that `operations` launches on a stream.
class Graph {
 public:
  Graph(Stream& stream, const std::function<void()>& operations);
  ~Graph() { report(cudaGraphExecDestroy(executable_), "destroy a graph"); }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  void launch(Stream& stream) { check(cudaGraphLaunch(executable_, stream.get()), "launch a graph"); }

 private:
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace ntx::cuda
