#include "core/thread_pool.h"

namespace ntx {

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
}

void ThreadPool::run(int count, const void* context, Call call) {
  count_ = count;
  context_ = context;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_.store(count, std::memory_order_release);
  ++generation_;
  generation_.notify_all();

  drain(0);
  for (Spinner spinner; unfinished_.load(std::memory_order_acquire) != 0;) spinner.pause();
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  // A claim that comes too late drives the count below zero, which the next loop overwrites.
  for (int left; (left = unclaimed_.fetch_sub(1, std::memory_order_acquire)) > 0; ++finished) {
    call_(context_, count_ - left, thread);
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  for (uint32_t seen = 0;;) {
    for (Spinner spinner; generation_.load() == seen; spinner.pause()) {
      if (spinner.turns() > Spinner::kTurnsBeforeSleep) generation_.wait(seen);
    }
    seen = generation_.load();
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace ntx
