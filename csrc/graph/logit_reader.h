#pragma once

#include <exception>
#include <optional>

#include "graph/device_sampler.h"

namespace ntx {

// Turns the last pass's logits into tokens, fetching as little of them from the device as it can.
class LogitReader {
 public:
  static size_t host_bytes(const Device& device, const Demands& demands);
  static size_t device_bytes(const Device& device, const Demands& demands);
  LogitReader(Device& device, Executor& executor, const Demands& demands);

  // Before a pass, which will leave its logits there.
  void expect(const float* logits) { logits_ = logits; }

  // The last operation of a pass, or of a slice of one that so many rows with logits precede.
  void find_best(int first) { executor_.find_best(logits_ + first * vocab_size_, best_.as<int>() + first); }
  // Between queueing a pass and waiting for it: queues its draws behind it. What goes wrong is left for
  // drawn() to throw, so that the pass itself ends well.
  void queue_draws(const DrawSource& source, std::span<const int> logit_rows);
  // At the same point: does the device's part of likeliest() at its last temperature, which spares a trip.
  void list_ahead(size_t rows);
  // Once the pass has ended: which rows have logits. Throws if any is not finite.
  void accept(Pass&& pass);
  void forget() { logit_rows_.clear(), is_listed_ = false; }
  // After that: a token for each of the queued draws.
  std::vector<int> drawn();

  // A further draw from the last pass.
  int draw(Draw draw);
  // For each row with logits, `count` guesses at its next token.
  std::vector<Guess> likeliest(size_t count, float temperature);
  // Valid until the next call.
  std::span<float> logits(int row);

 private:
  // As many of the draws from `first` on as the device takes at once. False if it has nothing to do for them.
  bool queue_batch(size_t first, std::span<const int> logit_rows);
  // False if the device makes no lists.
  bool list(size_t first, size_t count);

  Executor& executor_;
  const size_t vocab_size_;
  const float* logits_ = nullptr;
  PinnedMemory best_, row_, lists_;
  std::optional<DeviceSampler> device_sampler_;  // none where the logits lie in the host's memory
  std::vector<int> logit_rows_;
  size_t vocabulary_ = 0;  // of the last pass
  float list_temperature_ = 1;
  bool is_listed_ = false;

  std::vector<Draw> draws_;
  size_t batch_end_ = 0;
  std::exception_ptr failure_;
};

}  // namespace ntx
