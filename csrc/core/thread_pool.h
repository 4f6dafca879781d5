#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace ntx {

// Runs short parallel loops. Workers spin between the loops of a pass and sleep between requests.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`; the caller is thread 0. Tasks must not throw.
  // A loop ends when its tasks have, so a worker that has lost its core holds nobody up.
  template <class Task>
  void for_each(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    run(count, &task, [](const void* context, int index, int thread) {
      (*static_cast<const Task*>(context))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* context, int index, int thread);

  void run(int count, const void* context, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  // Read only by whoever holds a task of the current loop.
  int count_ = 0;
  const void* context_ = nullptr;
  Call call_ = nullptr;

  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint32_t> generation_{0};
  std::atomic<bool> stopping_{false};
  std::vector<std::jthread> workers_;
};

// Waits for another thread without sleeping. It offers the core to others now and then, since there may be
// more threads than cores.
class Spinner {
 public:
  static constexpr uint64_t kTurnsBeforeSleep =
      50'000;  // a millisecond or two: longer than the gap between passes

  void pause() {
    if (++turns_ % 64 == 0) {
      std::this_thread::yield();
    } else {
      __builtin_ia32_pause();
    }
  }
  uint64_t turns() const { return turns_; }

 private:
  uint64_t turns_ = 0;
};

}  // namespace ntx
