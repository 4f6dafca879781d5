#include "graph/cpu_helper.h"

#include "core/error.h"
#include "graph/schedule.h"

namespace ntx {
namespace {

constexpr size_t kFlagBytes = 256;  // a cache line each, and what follows stays aligned

size_t input_floats(const Dimensions& dims) { return size_t(CpuHelper::kMaxRows) * 2 * dims.widest_input(); }

size_t mailbox_bytes(const Dimensions& dims) {
  const int outputs =
      greater(greater(dims.vocab_size, 2 * dims.ffn_width), greater(dims.qkv_width(), dims.width));
  const size_t output_floats = size_t(CpuHelper::kMaxRows) * (outputs + 3 * Mailbox::kOutputAlignment);
  return 2 * kFlagBytes + (input_floats(dims) + output_floats) * sizeof(float);
}

}  // namespace

size_t CpuHelper::bytes(const Dimensions& dims, int threads) {
  return mailbox_bytes(dims) + cpu::Multiplier::bytes(dims.widest_input(), kMaxRows, threads);
}

CpuHelper::CpuHelper(Device& device, const Dimensions& dims, int threads, Trace& trace)
    : trace_(trace),
      pool_(threads),
      multiplier_(dims.widest_input(), kMaxRows, dims.norm_epsilon, pool_, *cpu::usable_kernels().front()),
      memory_(device, mailbox_bytes(dims)) {
  mailbox_.sent = memory_.as<uint32_t>();
  mailbox_.answered = reinterpret_cast<uint32_t*>(memory_.data() + kFlagBytes);
  mailbox_.input = reinterpret_cast<float*>(memory_.data() + 2 * kFlagBytes);
  mailbox_.outputs = mailbox_.input + input_floats(dims);
  worker_ = std::jthread([this] { work(); });
}

CpuHelper::~CpuHelper() {
  dropping_ = true;
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

Mailbox CpuHelper::submit(const Input& input, int rows, std::span<const Product> products) {
  require(rows <= kMaxRows, "too many rows to share with the CPU");
  Input sent = input;
  sent.values = mailbox_.input;
  if (input.up) sent.up = mailbox_.input + size_t(rows) * input.width;
  std::vector<Product> own;
  float* out = mailbox_.outputs;
  for (const Product& product : products) {
    own.push_back(
        {product.weights, product.type, product.rows, nullptr, out, Mailbox::output_stride(products), false});
    out += round_up(product.rows, Mailbox::kOutputAlignment);
  }
  const auto multiply = [this, sent, rows, own = std::move(own)](cpu::Multiplier& multiplier) {
    trace_.time("CPU share", "multiply", weight_bytes(own, sent.width), nullptr, [&] {
      multiplier.set_input(sent, rows);
      multiplier.multiply(own);
    });
  };
  push(multiply, true);
  return mailbox_;
}

Flag CpuHelper::submit(std::function<void(cpu::Multiplier&)> work) {
  push(std::move(work), false);
  return {mailbox_.answered, mailbox_.ticket};
}

void CpuHelper::push(std::function<void(cpu::Multiplier&)> work, bool awaits_input) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back({std::move(work), ++mailbox_.ticket, awaits_input});
  }
  ++waiting_;
  changed_.notify_all();
}

void CpuHelper::reset() {
  dropping_ = true;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return jobs_.empty(); });
  dropping_ = false;
}

void CpuHelper::work() {
  for (;;) {
    // A mixture's jobs come one at a time, and waking up would take as long as doing one.
    for (Spinner spinner; waiting_ <= 0 && spinner.turns() < Spinner::kTurnsBeforeSleep;) spinner.pause();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const Job& job = jobs_.front();
    lock.unlock();

    const std::atomic_ref sent(*mailbox_.sent);
    for (Spinner spinner;
         job.awaits_input && sent.load(std::memory_order_acquire) != job.ticket && !dropping_;)
      spinner.pause();
    if (!dropping_) {
      job.work(multiplier_);
      std::atomic_ref(*mailbox_.answered).store(job.ticket, std::memory_order_release);
    }

    lock.lock();
    jobs_.pop_front();
    --waiting_;
    changed_.notify_all();
  }
}

}  // namespace ntx
