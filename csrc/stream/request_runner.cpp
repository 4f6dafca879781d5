#include "stream/request_runner.h"

#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "base/numbers.h"
#include "core/error.h"

#ifdef NTX_HAVE_LIBURING
#include <liburing.h>
#endif

namespace ntx {

bool Request::advance(int64_t result) {
  if (result == -EINTR || result == -EAGAIN) return true;
  if (result < 0) error = int(-result);
  if (result <= 0) return false;
  done += result;
  return done < required;
}

namespace {

class ThreadRunner final : public RequestRunner {
 public:
  std::string name() const override { return "threads"; }

  void run(std::span<Request> requests) override {
    constexpr size_t kThreads = 8;
    std::atomic<size_t> next{0};
    const auto work = [&] {
      for (size_t index; (index = next++) < requests.size();) {
        Request& request = requests[index];
        for (bool more = true; more;) {
          const ssize_t result = pread(request.descriptor, request.to + request.done,
                                       request.bytes - request.done, request.offset + request.done);
          more = request.advance(result < 0 ? -errno : result);
        }
      }
    };
    // Starting a thread costs little beside a read of a megabyte.
    std::vector<std::jthread> helpers;
    for (size_t i = 1; i < lesser(kThreads, requests.size()); ++i) helpers.emplace_back(work);
    work();
  }
};

#ifdef NTX_HAVE_LIBURING

class Uring {
 public:
  Uring() {
    if (const int result = io_uring_queue_init(kDepth, &ring_, 0); result < 0) {
      throw system_failure("io_uring is not available", -result);
    }
  }
  ~Uring() { io_uring_queue_exit(&ring_); }
  Uring(const Uring&) = delete;
  Uring& operator=(const Uring&) = delete;

  bool can_read() {
    const std::unique_ptr<io_uring_probe, void (*)(io_uring_probe*)> probe(io_uring_get_probe_ring(&ring_),
                                                                           io_uring_free_probe);
    return probe && io_uring_opcode_supported(probe.get(), IORING_OP_READ);
  }

  void run(std::span<Request> requests) {
    size_t next = 0, in_flight = 0;
    while (next < requests.size() || in_flight > 0) {
      for (; in_flight < kDepth && next < requests.size(); ++in_flight) prepare(requests[next++]);
      const int result = io_uring_submit_and_wait(&ring_, 1);
      if (result < 0 && result != -EINTR && result != -EAGAIN && result != -EBUSY) {
        abandon(in_flight - io_uring_sq_ready(&ring_));
        throw system_failure("io_uring failed", -result);
      }
      for (io_uring_cqe* completion; io_uring_peek_cqe(&ring_, &completion) == 0;) {
        Request& request = *static_cast<Request*>(io_uring_cqe_get_data(completion));
        const bool more = request.advance(completion->res);
        io_uring_cqe_seen(&ring_, completion);
        if (more) {
          prepare(request);
        } else {
          --in_flight;
        }
      }
    }
  }

 private:
  static constexpr unsigned kDepth = 32;

  // There is always a free entry, since no more than kDepth requests are in flight.
  void prepare(Request& request) {
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_read(entry, request.descriptor, request.to + request.done, request.bytes - request.done,
                       request.offset + request.done);
    io_uring_sqe_set_data(entry, &request);
  }

  // The caller will reuse its buffers, so reads that the kernel has accepted must end first.
  void abandon(size_t submitted) {
    while (submitted > 0) {
      io_uring_cqe* completion;
      if (io_uring_peek_cqe(&ring_, &completion) == 0) {
        io_uring_cqe_seen(&ring_, completion);
        --submitted;
      } else {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  }

  io_uring ring_;
};

// Lends each caller a ring of its own.
class UringRunner final : public RequestRunner {
 public:
  UringRunner() {
    idle_.push_back(std::make_unique<Uring>());
    if (!idle_.back()->can_read()) throw Error("this kernel's io_uring is too old");
  }

  std::string name() const override { return "io_uring"; }

  void run(std::span<Request> requests) override {
    std::unique_ptr<Uring> ring;
    {
      const std::lock_guard lock(mutex_);
      if (!idle_.empty()) {
        ring = std::move(idle_.back());
        idle_.pop_back();
      }
    }
    if (!ring) ring = std::make_unique<Uring>();
    ring->run(requests);
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(ring));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Uring>> idle_;
};

#endif

}  // namespace

std::unique_ptr<RequestRunner> create_thread_runner() { return std::make_unique<ThreadRunner>(); }

std::unique_ptr<RequestRunner> create_uring_runner() {
#ifdef NTX_HAVE_LIBURING
  return std::make_unique<UringRunner>();
#else
  throw Error("ntx was built without liburing");
#endif
}

}  // namespace ntx
