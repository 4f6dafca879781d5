#pragma once

#include <thread>

#include "core/backend.h"
#include "core/thread_pool.h"
#include "cpu/kernels.h"

namespace ntx::cpu {

// Work is done by the time a call returns, so there is nothing for a fence to wait for.
class ImmediateQueue final : public Queue {
 public:
  void copy(void* to, const void* from, size_t bytes) override;
  void delay(std::chrono::microseconds duration) override { std::this_thread::sleep_for(duration); }
  void signal(Fence&) override {}
  void wait(Fence&) override {}
  void synchronize() override {}
  Stamp stamp() override { return host_stamp(); }
};

// `kernels` names one of usable_kernels(); empty takes the fastest. Its models must take turns.
std::shared_ptr<Device> open_device(int threads, const std::string& kernels);
// Only for planning: its buffers are about as large as a GPU's.
std::shared_ptr<Device> imagine_card();

}  // namespace ntx::cpu
