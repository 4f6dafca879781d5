#include "probe/paced_device.h"

#include <thread>

#include "core/error.h"

namespace ntx::probe {
namespace {

class PacedQueue final : public Queue {
 public:
  PacedQueue(Device& device, double rate)
      : queue_(device.create_queue()), idle_(device.create_fence()), rate_(rate) {}

  // The copy runs at full speed, but nothing behind it is queued until the slower link would have finished.
  void copy(void* to, const void* from, size_t bytes) override {
    using Clock = std::chrono::steady_clock;
    queue_->signal(*idle_);
    idle_->wait_on_host();
    // Waking late from the last sleep is not the link's fault.
    constexpr std::chrono::microseconds kOversleep{300};
    if (Clock::now() > free_at_ + kOversleep) free_at_ = Clock::now();
    free_at_ += std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(bytes / rate_));
    queue_->copy(to, from, bytes);
    std::this_thread::sleep_until(free_at_);
  }
  void delay(std::chrono::microseconds duration) override { queue_->delay(duration); }
  void signal(Fence& fence) override { queue_->signal(fence); }
  void wait(Fence& fence) override { queue_->wait(fence); }
  void synchronize() override { queue_->synchronize(); }
  Stamp stamp() override { return queue_->stamp(); }

 private:
  std::unique_ptr<Queue> queue_;
  std::unique_ptr<Fence> idle_;
  double rate_;
  std::chrono::steady_clock::time_point free_at_;
};

class PacedDevice final : public Device {
 public:
  PacedDevice(std::shared_ptr<Device> device, double rate) : device_(std::move(device)), rate_(rate) {}

  std::unique_ptr<Queue> create_link_queue() override {
    return std::make_unique<PacedQueue>(*device_, rate_);
  }
  double link_pace() const override { return rate_; }

  std::string name() const override { return device_->name() + " with a paced link"; }
  std::string address() const override { return device_->address(); }
  bool is_host() const override { return device_->is_host(); }
  Capacity capacity() const override { return device_->capacity(); }
  std::unique_ptr<Memory> allocate(size_t bytes) override { return device_->allocate(bytes); }
  std::unique_ptr<Memory> pin(uint8_t* host, size_t bytes) override { return device_->pin(host, bytes); }
  std::unique_ptr<Memory> allocate_pinned(size_t bytes) override { return device_->allocate_pinned(bytes); }
  std::unique_ptr<Queue> create_queue() override { return device_->create_queue(); }
  std::unique_ptr<Fence> create_fence() override { return device_->create_fence(); }
  size_t scratch_bytes(const Demands& demands) const override { return device_->scratch_bytes(demands); }
  size_t pass_scratch_bytes(const Demands& demands, int rows) const override {
    return device_->pass_scratch_bytes(demands, rows);
  }
  std::unique_ptr<Executor> create_executor(const Demands& demands) override {
    return device_->create_executor(demands);
  }

 private:
  std::shared_ptr<Device> device_;
  double rate_;
};

}  // namespace

std::shared_ptr<Device> with_paced_link(std::shared_ptr<Device> device, double bytes_per_second) {
  require(bytes_per_second > 0, "a link needs a rate");
  return std::make_shared<PacedDevice>(std::move(device), bytes_per_second);
}

}  // namespace ntx::probe
