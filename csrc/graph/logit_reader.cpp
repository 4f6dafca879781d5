#include "graph/logit_reader.h"

#include <algorithm>
#include <utility>

namespace ntx {
namespace {

constexpr size_t kListsAtOnce = 32;

size_t index_of(int row, std::span<const int> logit_rows) {
  const auto found = std::ranges::lower_bound(logit_rows, row);
  require(found != logit_rows.end() && *found == row, "that row of the last pass has no logits");
  return found - logit_rows.begin();
}

// Every pass finds that token anyway.
bool takes_best(const Draw& draw) { return draw.selection.greedy() && !draw.changes_logits(); }

}  // namespace

size_t LogitReader::host_bytes(const Device& device, const Demands& demands) {
  const size_t vocab_size = demands.vocab_size, max_logit_rows = demands.max_logit_rows;
  return max_logit_rows * sizeof(int) + vocab_size * sizeof(float) + kListsAtOnce * sizeof(Shortlist) +
         (device.is_host() ? sampling_bytes(vocab_size)
                           : DeviceSampler::host_bytes(vocab_size, max_logit_rows));
}

size_t LogitReader::device_bytes(const Device& device, const Demands& demands) {
  return device.is_host() ? 0 : DeviceSampler::device_bytes(demands.vocab_size, demands.max_logit_rows);
}

LogitReader::LogitReader(Device& device, Executor& executor, const Demands& demands)
    : executor_(executor),
      vocab_size_(demands.vocab_size),
      best_(device, demands.max_logit_rows * sizeof(int)),
      row_(device, vocab_size_ * sizeof(float)),
      lists_(device, kListsAtOnce * sizeof(Shortlist)) {
  if (!device.is_host()) device_sampler_.emplace(device, vocab_size_, demands.max_logit_rows);
}

void LogitReader::accept(Pass&& pass) {
  if (std::count(best_.as<int>(), best_.as<int>() + pass.logit_rows.size(), kNotFinite) > 0) {
    throw Error(
        "The model's output is NaN or infinite, so its weights are damaged. Download or convert it again.");
  }
  logit_rows_ = std::move(pass.logit_rows);
  vocabulary_ = pass.vocabulary;
}

std::span<float> LogitReader::logits(int row) {
  executor_.queue().copy(row_.data(), logits_ + index_of(row, logit_rows_) * vocab_size_,
                         vocabulary_ * sizeof(float));
  executor_.queue().synchronize();
  return {row_.as<float>(), vocabulary_};
}

bool LogitReader::queue_batch(size_t first, std::span<const int> logit_rows) {
  batch_end_ = draws_.size();
  if (!device_sampler_) return false;
  device_sampler_->clear();
  for (batch_end_ = first; batch_end_ < draws_.size(); ++batch_end_) {
    const Draw& draw = draws_[batch_end_];
    if (takes_best(draw)) continue;
    if (!device_sampler_->add(draw, logits_ + index_of(draw.row, logit_rows) * vocab_size_)) break;
  }
  if (device_sampler_->jobs().empty()) return false;
  executor_.draw(device_sampler_->jobs(), int(vocab_size_));
  return true;
}

void LogitReader::queue_draws(const DrawSource& source, std::span<const int> logit_rows) {
  failure_ = nullptr;
  try {
    draws_ = source();
    queue_batch(0, logit_rows);
  } catch (const std::exception&) {
    failure_ = std::current_exception();
  }
}

std::vector<int> LogitReader::drawn() {
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  std::vector<int> tokens;
  for (size_t job = 0; const Draw& draw : draws_) {
    if (tokens.size() == batch_end_) {
      job = 0;
      if (queue_batch(batch_end_, logit_rows_)) executor_.queue().synchronize();
    }
    if (takes_best(draw)) {
      tokens.push_back(best_.as<int>()[index_of(draw.row, logit_rows_)]);
    } else {
      tokens.push_back(device_sampler_ ? *device_sampler_->jobs()[job++].token
                                       : sample(logits(draw.row), draw));
    }
    if (tokens.back() == kNoToken) throw no_token_left();
  }
  return tokens;
}

int LogitReader::draw(Draw draw) {
  failure_ = nullptr;
  draws_.clear();
  draws_.push_back(std::move(draw));
  batch_end_ = 0;
  return drawn()[0];
}

bool LogitReader::list(size_t first, size_t count) {
  const std::span lists(lists_.as<Shortlist>(), count);
  for (size_t i = 0; i < count; ++i) {
    lists[i].logits = logits_ + (first + i) * vocab_size_;
    lists[i].temperature = list_temperature_;
  }
  return executor_.shortlist(lists);
}

void LogitReader::list_ahead(size_t rows) { is_listed_ = rows > 0 && rows <= kListsAtOnce && list(0, rows); }

std::vector<Guess> LogitReader::likeliest(size_t count, float temperature) {
  require(temperature > 0, "probabilities need a temperature above zero");
  const bool was_listed = std::exchange(is_listed_, false) && temperature == list_temperature_;
  list_temperature_ = temperature;
  std::vector<Guess> guesses(logit_rows_.size() * count);
  for (size_t first = 0; first < logit_rows_.size(); first += kListsAtOnce) {
    const std::span lists(lists_.as<Shortlist>(), lesser(logit_rows_.size() - first, kListsAtOnce));
    const bool listed = was_listed || list(first, lists.size());
    for (size_t i = 0; i < lists.size(); ++i) {
      const std::span<Guess> out = std::span(guesses).subspan((first + i) * count, count);
      if (listed && lists[i].count <= Shortlist::kRoom) {
        find_likeliest(lists[i], out);
      } else {
        find_likeliest(logits(logit_rows_[first + i]), best_.as<int>()[first + i], temperature, out);
      }
    }
  }
  return guesses;
}

}  // namespace ntx
