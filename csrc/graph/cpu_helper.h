#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/trace.h"
#include "cpu/attention.h"
#include "cpu/multiplier.h"

namespace ntx {

// Computes on weights and KV pages in RAM, while the device works on the rest of the same operation.
//
// Jobs are queued as the pass is, well ahead of the device. From then on the two sides meet only through
// a Mailbox, and neither the driver nor the calling thread is involved.
class CpuHelper {
 public:
  static constexpr int kMaxRows = 16;  // of a pass. Beyond this, streaming a dense model beats any CPU

  // `batch_rows` are the most that work with a Multiplier gives it at once, and at least kMaxRows.
  static size_t bytes(const Demands& demands, int threads, int batch_rows);
  CpuHelper(Device& device, const Demands& demands, int threads, int batch_rows, Trace& trace);
  ~CpuHelper();

  // `input.norm` and the products' weights are in host memory. Biases are left to the device.
  Mailbox submit(const Input& input, int rows, std::span<const Product> products);
  // The device sends Attention::qkv. Norms are in host memory.
  Mailbox submit(Attention attention, std::shared_ptr<const cpu::EarlyPages> pages);
  // Work whose input is in host memory already. Returns the flag that says it is done.
  Flag submit(std::function<void(cpu::Multiplier&)> work);
  // A job that waits for anything must end when this is true.
  bool is_dropping() const { return dropping_; }
  // Drops the jobs of an abandoned pass. The device's queue must be idle.
  void reset();

 private:
  struct Job {
    std::function<void(cpu::Multiplier&)> work;
    uint32_t ticket;
    bool awaits_input;
    std::function<void()> meanwhile;
  };

  void push(std::function<void(cpu::Multiplier&)> work, bool awaits_input,
            std::function<void()> meanwhile = {});
  bool has_input(uint32_t ticket) const;
  void work();

  Trace& trace_;
  ThreadPool pool_;
  cpu::Multiplier multiplier_;
  PinnedMemory memory_;
  Mailbox mailbox_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;         // the front one may be under way
  std::atomic<int> waiting_{0};  // how many there are
  std::atomic<bool> dropping_{false};
  bool stopping_ = false;
  std::jthread worker_;
};

}  // namespace ntx
