#pragma once

#include "core/host_memory.h"
#include "core/thread_pool.h"
#include "cpu/kernels.h"

namespace ntx::cpu {

// Matrix products on a thread pool.
class Multiplier {
 public:
  static size_t bytes(int max_width, int max_rows, int threads);
  Multiplier(int max_width, int max_rows, ThreadPool& pool, const Kernels& kernels);

  // Takes `rows` rows of the input: the first ones, or those in `chosen`. `activation` joins them with an
  // `up`.
  void set_input(const Input& input, int rows, const int* chosen = nullptr, Activation activation = {});
  // With `inputs`, each product multiplies its own range of those rows.
  void multiply(std::span<const Product> products, const RowRange* inputs = nullptr);
  // Until `ready` says that their input has come, each thread fetches the first weights that it will
  // multiply.
  void warm(std::span<const Product> products, int width, const std::function<bool()>& ready);
  int max_rows() const { return max_rows_; }
  const Kernels& kernels() const { return kernels_; }

 private:
  // Each thread owns a slice of every product, and works through them in the same steps.
  struct Step {
    const Product* product;
    RowRange inputs;
    int index, count;  // among the product's
    int unit;          // rows that stay together
    int turn;          // of the slices among the threads
  };
  // The steps of a thread that nobody has taken. It takes the first, and others take the last.
  class alignas(64) Share {
   public:
    static constexpr int kNone = -1;

    void reset(int steps) { range_.store(uint64_t(steps) << 32, std::memory_order_relaxed); }
    int take(bool last);

   private:
    std::atomic<uint64_t> range_{0};
  };

  void prepare(const Input& input, Activation activation, int from, int first, const Activations& to) const;
  void cut_steps(std::span<const Product> products, const RowRange* inputs, int input_rows, int width);
  RowRange rows_of(const Step& step, int owner) const;
  std::span<const uint8_t> weights_of(int step, int owner, int width) const;
  void work_through(int owner, int thread, const Step*& last);

  ThreadPool& pool_;
  const Kernels& kernels_;
  int max_rows_;
  size_t panel_bytes_;
  HostMemory memory_;  // a panel for each thread, then the activations
  Activations activations_;
  std::vector<Step> steps_;
  std::vector<Share> shares_;
};

}  // namespace ntx::cpu
