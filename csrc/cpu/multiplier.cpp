#include "cpu/multiplier.h"

#include <algorithm>

#include "cpu/norm.h"
#include "quant/formats.h"

namespace ntx::cpu {
namespace {

constexpr int kGatedStretch = 8 * kSpan;    // what repays a task of its own
constexpr size_t kWarmBytes = 1536 * kKiB;  // about what a core can keep in its caches
constexpr size_t kWarmStep = 4 * kKiB;
constexpr size_t kStepBytes = 32 * kKiB;  // the threads finish within one such step of one another

void fetch(std::span<const uint8_t> bytes) {
  for (size_t at = 0; at < bytes.size(); at += 64) __builtin_prefetch(&bytes[at], 0, 2);
}

}  // namespace

size_t Multiplier::bytes(int max_width, int max_rows, int threads) {
  const size_t count = size_t(round_up(max_width, kSpan)) * max_rows;
  return threads * panel_bytes(max_width) + count + sizeof(float) * (count + 2 * count / 32 + count / 16);
}

Multiplier::Multiplier(int max_width, int max_rows, ThreadPool& pool, const Kernels& kernels)
    : pool_(pool),
      kernels_(kernels),
      max_rows_(max_rows),
      panel_bytes_(panel_bytes(max_width)),
      memory_(bytes(max_width, max_rows, pool.size())),
      shares_(pool.size()) {
  const size_t count = size_t(round_up(max_width, kSpan)) * max_rows;
  activations_.quants = memory_.as<int8_t>() + pool.size() * panel_bytes_;
  activations_.values = reinterpret_cast<float*>(activations_.quants + count);
  activations_.scales = activations_.values + count;
  activations_.sums_32 = activations_.scales + count / 32;
  activations_.sums_16 = activations_.sums_32 + count / 32;
}

void Multiplier::set_input(const Input& input, int rows, const int* chosen, Activation activation) {
  activations_.rows = rows;
  activations_.width = input.width;
  activations_.stride = round_up(input.width, kSpan);
  // The threads would wait for a few wide rows. A norm needs its whole row, but a gate does not.
  const int stretch = input.up && rows < pool_.size() ? kGatedStretch : activations_.stride;
  const int stretches = ceil_div(activations_.stride, stretch);
  pool_.for_each(rows * stretches, [&](int index, int) {
    const int row = index / stretches, first = index % stretches * stretch;
    prepare(input, activation, chosen ? chosen[row] : row, first,
            activations_.stretch(row, first, lesser(stretch, activations_.stride - first)));
  });
}

void Multiplier::prepare(const Input& input, Activation activation, int from, int first,
                         const Activations& to) const {
  const size_t offset = size_t(from) * input.width + first;
  if (input.up) {
    kernels_.gate(input.values + offset, input.up + offset, to.width, activation, input.clamped, to.values);
  } else if (input.silu) {
    std::transform(input.values + offset, input.values + offset + to.width, to.values, silu);
  } else if (input.squared_relu) {
    std::transform(input.values + offset, input.values + offset + to.width, to.values, squared_relu);
  } else if (input.norm) {
    rms_norm(input.values + offset, input.norm, to.width, input.norm_epsilon, to.values);
  } else {
    std::copy_n(input.values + offset, to.width, to.values);
  }
  std::fill(to.values + to.width, to.values + to.stride, 0.0f);
  if (kernels_.quantize) kernels_.quantize(to, 0);
}

int Multiplier::Share::take(bool last) {
  for (uint64_t range = range_.load(std::memory_order_relaxed);;) {
    const int first = int(uint32_t(range)), end = int(range >> 32);
    if (first == end) return kNone;
    if (range_.compare_exchange_weak(range, last ? range - (uint64_t(1) << 32) : range + 1,
                                     std::memory_order_relaxed))
      return last ? end - 1 : first;
  }
}

// A few rows of input are bound by memory, which likes long runs. Their slices do not depend on the other
// products, so that a thread finds what it has warmed. With more rows, a step is a panel.
void Multiplier::cut_steps(std::span<const Product> products, const RowRange* inputs, int input_rows,
                           int width) {
  steps_.clear();
  int turn = 0;
  for (const Product& product : products) {
    const RowRange own = inputs ? *inputs++ : RowRange{0, input_rows};
    const bool panels = own.count > kFewTokens;
    const int unit = panels ? kPanelRows : 1, units = ceil_div(ceil_div(product.rows, unit), pool_.size());
    const size_t bytes = units * block_shape(product.type).bytes_for(width);
    const int count = panels ? units : lesser(units, int(ceil_div(bytes, kStepBytes)));
    for (int index = 0; index < count; ++index)
      steps_.push_back({&product, own, index, count, unit, panels ? turn : 0});
    ++turn;
  }
}

RowRange Multiplier::rows_of(const Step& step, int owner) const {
  const int64_t units = ceil_div(step.product->rows, step.unit), pieces = int64_t(pool_.size()) * step.count;
  const int piece = (owner + step.turn) % pool_.size() * step.count + step.index;
  const auto start = [&](int at) { return lesser(step.product->rows, int(at * units / pieces) * step.unit); };
  return {start(piece), start(piece + 1) - start(piece)};
}

std::span<const uint8_t> Multiplier::weights_of(int step, int owner, int width) const {
  if (step < 0 || step >= int(steps_.size())) return {};
  const Product& product = *steps_[step].product;
  const size_t row_bytes = block_shape(product.type).bytes_for(width);
  const RowRange rows = rows_of(steps_[step], owner);
  return {product.weights + rows.first * row_bytes, rows.count * row_bytes};
}

void Multiplier::warm(std::span<const Product> products, int width, const std::function<bool()>& ready) {
  if (ready()) return;
  cut_steps(products, nullptr, 1, width);
  pool_.for_each(pool_.size(), [&](int, int thread) {
    size_t warmed = 0;
    for (int step = 0; step < int(steps_.size()); ++step) {
      const std::span weights = weights_of(step, thread, width);
      for (size_t at = 0; at < weights.size(); at += kWarmStep, warmed += kWarmStep) {
        if (warmed >= kWarmBytes || ready()) return;
        fetch(weights.subspan(at, lesser(kWarmStep, weights.size() - at)));
      }
    }
  });
}

void Multiplier::work_through(int owner, int thread, const Step*& last) {
  const bool backwards = owner != thread;
  std::span<const uint8_t> next;
  for (int index; (index = shares_[owner].take(backwards)) != Share::kNone;) {
    const Step& step = steps_[index];
    const std::span weights = weights_of(index, owner, activations_.width);
    if (weights.empty()) continue;
    if (weights.data() != next.data()) fetch(weights.first(lesser(kPrefetchDistance, weights.size())));
    next = weights_of(backwards ? index - 1 : index + 1, owner, activations_.width);
    const bool alike = last && last->product->type == step.product->type &&
                       last->inputs.first == step.inputs.first && last->inputs.count == step.inputs.count;
    kernels_.multiply(*step.product, rows_of(step, owner), activations_.part(step.inputs),
                      {memory_.data() + thread * panel_bytes_, alike}, next.data());
    last = &step;
  }
}

void Multiplier::multiply(std::span<const Product> products, const RowRange* inputs) {
  cut_steps(products, inputs, activations_.rows, activations_.width);
  for (Share& share : shares_) share.reset(int(steps_.size()));
  pool_.for_each(pool_.size(), [&](int, int thread) {
    const Step* last = nullptr;
    work_through(thread, thread, last);
    // Asked for together, the others' shares cost one wait and not one each.
    for (const Share& share : shares_) __builtin_prefetch(&share);
    for (int other = 1; other < pool_.size(); ++other)
      work_through((thread + other) % pool_.size(), thread, last);
  });
}

}  // namespace ntx::cpu
