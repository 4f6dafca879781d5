#include "graph/cpu_helper.h"

#include "core/error.h"
#include "graph/schedule.h"

namespace ntx {
namespace {

constexpr size_t kFlagBytes = 256;  // a cache line each, and what follows stays aligned
constexpr int kMostProducts = 6;    // three matrices, each with rows in tier B and rows that are lent

size_t input_floats(const Demands& demands) {
  int width = 2 * demands.widest_input;
  for (const KvShape& shape : demands.groups) width = greater(width, shape.qkv_width());
  return size_t(CpuHelper::kMaxRows) * width;
}

size_t mailbox_bytes(const Demands& demands) {
  const size_t output_floats =
      size_t(CpuHelper::kMaxRows) * (demands.widest_output + kMostProducts * Mailbox::kOutputAlignment);
  return 2 * kFlagBytes + (input_floats(demands) + output_floats) * sizeof(float);
}

}  // namespace

size_t CpuHelper::bytes(const Demands& demands, int threads, int batch_rows) {
  return mailbox_bytes(demands) + cpu::Multiplier::bytes(demands.widest_input, batch_rows, threads);
}

CpuHelper::CpuHelper(Device& device, const Demands& demands, int threads, int batch_rows, Trace& trace)
    : trace_(trace),
      pool_(threads),
      multiplier_(demands.widest_input, batch_rows, pool_, *cpu::usable_kernels().front()),
      memory_(device, mailbox_bytes(demands)) {
  mailbox_.sent = memory_.as<uint32_t>();
  mailbox_.answered = reinterpret_cast<uint32_t*>(memory_.data() + kFlagBytes);
  mailbox_.input = reinterpret_cast<float*>(memory_.data() + 2 * kFlagBytes);
  mailbox_.outputs = mailbox_.input + input_floats(demands);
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
  const auto warm = [this, own, width = input.width, ticket = mailbox_.ticket + 1] {
    multiplier_.warm(own, width, [&] { return has_input(ticket); });
  };
  const auto multiply = [this, sent, rows, own = std::move(own)](cpu::Multiplier& multiplier) {
    trace_.time("CPU share", "multiply", weight_bytes(own, sent.width), nullptr, [&] {
      multiplier.set_input(sent, rows);
      multiplier.multiply(own);
    });
  };
  push(multiply, true, rows <= cpu::kFewTokens ? warm : std::function<void()>());
  return mailbox_;
}

Mailbox CpuHelper::submit(Attention attention, std::shared_ptr<const cpu::EarlyPages> pages) {
  attention.qkv = mailbox_.input;
  attention.out = mailbox_.outputs;
  attention.log_totals = attention.out + pages->rows * attention.shape.query_width();
  const auto attend = [this, attention, pages = std::move(pages)](cpu::Multiplier& multiplier) {
    trace_.time("CPU share", "attention", 0, nullptr,
                [&] { cpu::attend_early(pool_, multiplier.kernels(), *pages, attention); });
  };
  push(attend, true);
  return mailbox_;
}

Flag CpuHelper::submit(std::function<void(cpu::Multiplier&)> work) {
  push(std::move(work), false);
  return {mailbox_.answered, mailbox_.ticket};
}

void CpuHelper::push(std::function<void(cpu::Multiplier&)> work, bool awaits_input,
                     std::function<void()> meanwhile) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back({std::move(work), ++mailbox_.ticket, awaits_input, std::move(meanwhile)});
  }
  ++waiting_;
  changed_.notify_all();
}

bool CpuHelper::has_input(uint32_t ticket) const {
  return std::atomic_ref(*mailbox_.sent).load(std::memory_order_acquire) == ticket;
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

    if (job.meanwhile && !dropping_) job.meanwhile();
    for (Spinner spinner; job.awaits_input && !has_input(job.ticket) && !dropping_;) spinner.pause();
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
