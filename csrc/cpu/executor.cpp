#include "cpu/executor.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/attention.h"
#include "cpu/experts.h"
#include "cpu/indexer.h"
#include "cpu/pooling.h"
#include "cpu/recurrence.h"
#include "cpu/team.h"
#include "quant/formats.h"

namespace ntx::cpu {

CpuExecutor::CpuExecutor(const Demands& demands, ThreadPool& pool, const Kernels& kernels)
    : demands_(demands),
      pool_(pool),
      kernels_(kernels),
      multiplier_(demands.widest_input, demands.max_rows, pool, kernels),
      head_inputs_(size_t(demands.max_rows) * demands.widest_head) {}

void CpuExecutor::run(const Pass& pass, bool, const std::function<void()>& operations,
                      const std::function<void()>& meanwhile) {
  pass_ = &pass;
  operations();
  meanwhile();
}

void CpuExecutor::embed(RowRange rows, WeightType type, int width, float scale, float* out) {
  pool_.for_each(rows.count, [&](int row, int) {
    const std::span values(out + size_t(row) * width, width);
    dequantize_row(type, pass_->embeddings[rows.first + row], width, values.data());
    for (float& value : values) value *= scale;
  });
}

void CpuExecutor::compute_rows(std::span<const RowWork> chain) {
  const int parts = std::ranges::max(chain, {}, &RowWork::parts).parts;
  pool_.for_each(pass_->input_rows(chain[0].logit_rows_only) * parts, [&](int task, int) {
    LoneThread team;
    for (const RowWork& work : chain) {
      if (task % parts >= work.parts) continue;
      const int row = task / parts, part = task % parts;
      if (work.is_gating()) {
        kernels_.gate(work.operands[1].at(row, part), work.operands[2].at(row, part), work.operands[0].count,
                      {work.formula, {work.constants[0], work.constants[1]}}, false,
                      work.operands[0].at(row, part));
      } else {
        work.in_pass(pass_->rotations.data(), demands_.rotations, pass_->tokens.data()).run(team, row, part);
      }
    }
  });
}

void CpuExecutor::select_blocks(const Indexing& indexing) { cpu::select_blocks(pool_, *pass_, indexing); }

void CpuExecutor::pool_blocks(const Pooling& pooling) { cpu::pool_blocks(pool_, *pass_, pooling); }

void CpuExecutor::choose_entries(const Choosing& choosing) { cpu::choose_entries(pool_, *pass_, choosing); }

void CpuExecutor::convolve(const Convolution& convolution) {
  cpu::convolve(pool_, pass_->recurrence.view(pass_->size()), convolution);
}

void CpuExecutor::apply_delta_rule(const DeltaRule& rule) {
  cpu::apply_delta_rule(pool_, kernels_, pass_->recurrence.view(pass_->size()), rule);
}

void CpuExecutor::keep(const Keeping& keeping) {
  cpu::keep(pool_, pass_->recurrence.view(pass_->size()), keeping);
}

void CpuExecutor::set_input(const Input& input) {
  input_ = input;
  input_rows_ = pass_->input_rows(input.logit_rows_only);
  chosen_rows_ = input.logit_rows_only ? pass_->logit_rows.data() : nullptr;
  if (input.by_head.rows == 0) multiplier_.set_input(input, input_rows_, chosen_rows_);
}

void CpuExecutor::multiply(std::span<const Product> products) {
  if (input_.by_head.rows == 0) return multiplier_.multiply(products);
  for (const Product& product : products) multiply_by_head(product);
}

// Each head's inputs become rows of their own, for as many heads at once as the multiplier has room for.
void CpuExecutor::multiply_by_head(const Product& product) {
  const ByHead& by_head = input_.by_head;
  const size_t row_bytes = block_shape(product.type).bytes_for(input_.width);
  for (int row = product.first_row, end = row + product.rows; row < end;) {
    std::vector<Product> heads;
    std::vector<RowRange> inputs;
    int gathered = 0;
    for (; row < end && gathered + input_rows_ <= multiplier_.max_rows(); row += heads.back().rows) {
      const int head = row / by_head.rows;
      Product& own = heads.emplace_back(product);
      own.weights += (row - product.first_row) * row_bytes;
      own.rows = lesser(end, (head + 1) * by_head.rows) - row;
      own.out += product.column(by_head, row);
      inputs.push_back({gathered, input_rows_});
      for (int token = 0; token < input_rows_; ++token) {
        std::copy_n(input_.values + size_t(token) * by_head.input_stride + head * by_head.input_step,
                    input_.width, &head_inputs_[size_t(gathered++) * input_.width]);
      }
    }
    multiplier_.set_input({.values = head_inputs_.data(), .width = input_.width}, gathered);
    multiplier_.multiply(heads, inputs.data());
  }
}

void CpuExecutor::send_input(const Mailbox& mailbox) {
  float* to = mailbox.input;
  for (const float* from : {input_.values, input_.up}) {
    for (int row = 0; from && row < input_rows_; ++row) {
      to =
          std::copy_n(from + size_t(chosen_rows_ ? chosen_rows_[row] : row) * input_.width, input_.width, to);
    }
  }
  post({}, {mailbox.sent, mailbox.ticket});
}

void CpuExecutor::receive_outputs(const Mailbox& mailbox, std::span<const Product> products) {
  collect({mailbox.answered, mailbox.ticket}, {});
  const float* from = mailbox.outputs;
  for (int token = 0; token < input_rows_; ++token) {
    for (const Product& product : products) {
      for (int row = 0; row < product.rows; ++row) store_output(product, token, row, from[row]);
      from += round_up(product.rows, Mailbox::kOutputAlignment);
    }
  }
}

void CpuExecutor::post(std::span<const Transfer> transfers, Flag flag) {
  for (const auto& [to, from, bytes] : transfers) std::memcpy(to, from, bytes);
  std::atomic_ref(*flag.word).store(flag.ticket, std::memory_order_release);
}

void CpuExecutor::collect(Flag flag, std::span<const Transfer> transfers) {
  for (Spinner spinner; flag.word && !flag.raised();) spinner.pause();
  for (const auto& [to, from, bytes] : transfers) std::memcpy(to, from, bytes);
}

void CpuExecutor::route(const float* values, int width, int experts, std::span<const Router> routers) {
  for (const Router& router : routers) {
    multiplier_.set_input(
        {.values = values, .width = width, .norm = router.norm, .norm_epsilon = router.norm_epsilon},
        pass_->size());
    const Product product{reinterpret_cast<const uint8_t*>(router.weights),
                          WeightType::F32,
                          experts,
                          router.bias,
                          router.logits,
                          experts};
    multiplier_.multiply({&product, 1});
  }
}

void CpuExecutor::expand(const ExpertWork& work, std::span<const ExpertJob> jobs) {
  cpu::expand(multiplier_, work, jobs);
}

void CpuExecutor::contract(const ExpertWork& work, std::span<const ExpertJob> jobs) {
  cpu::contract(multiplier_, work, jobs);
}

void CpuExecutor::combine(const Combination& combination) {
  const size_t width = combination.width, active = combination.active;
  pool_.for_each(pass_->size(), [&](int row, int) {
    float* to = combination.values + row * width;
    for (const auto [place, weight] : std::span(combination.choices + row * active, active)) {
      for (size_t i = 0; i < width; ++i) to[i] += weight * combination.outputs[place * width + i];
    }
  });
}

void CpuExecutor::attend(const Attention& attention) { cpu::attend(pool_, kernels_, *pass_, attention); }

void CpuExecutor::join_attention(const Attention& attention, const Mailbox& mailbox) {
  collect({mailbox.answered, mailbox.ticket}, {});
  const KvShape& shape = attention.shape;
  join_heads(shape.head_size, pass_->size() * shape.heads, {attention.out, attention.log_totals},
             {mailbox.outputs, mailbox.outputs + pass_->size() * shape.query_width()});
}

void CpuExecutor::find_best(const float* logits, int* best) {
  pool_.for_each(int(pass_->logit_rows.size()), [&](int row, int) {
    const float* values = logits + size_t(row) * demands_.vocab_size;
    bool finite = true;
    float peak = -INFINITY;
    for (int token = 0; token < pass_->vocabulary; ++token) {
      finite &= std::isfinite(values[token]);
      if (values[token] > peak) [[unlikely]] {
        peak = values[token];
        best[row] = token;
      }
    }
    if (!finite) best[row] = kNotFinite;
  });
}

void CpuExecutor::move_slots(const KvShape& shape, int layers, std::span<const SlotMove> moves) {
  pool_.for_each(layers * shape.tiles(), [&](int tile, int) {
    for (const SlotMove& move : moves) {
      for (int index = 0; index < shape.head_size; ++index) move.apply(shape, tile, index);
    }
  });
}

void CpuExecutor::exchange(const Exchange& exchange) {
  std::swap_ranges(exchange.first, exchange.first + exchange.bytes, exchange.second);
}

}  // namespace ntx::cpu
