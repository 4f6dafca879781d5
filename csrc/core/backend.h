// What a back end provides. The graph and the streamer are written against this alone.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "core/draw.h"
#include "core/indexer.h"
#include "core/picks.h"
#include "core/pooling.h"
#include "core/rowwise.h"
#include "quant/type.h"

namespace ntx {

// Kernels load whole aligned words, so this much past the end of any weights must be readable.
constexpr size_t kOverread = 32;

// Owns memory, or a registration of memory, until it is destroyed.
class Memory {
 public:
  virtual ~Memory() = default;
  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

 protected:
  Memory() = default;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// A point in a queue. One that was never signalled counts as reached.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual void wait_on_host() = 0;
};

// When something happened, in seconds on the steady clock. Asking may wait until it has.
using Stamp = std::function<double()>;

inline Stamp host_stamp() {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  return [now] { return now.count(); };
}

// Work that the device does in order, possibly after the call has returned.
class Queue {
 public:
  virtual ~Queue() = default;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void delay(std::chrono::microseconds duration) = 0;
  virtual void signal(Fence& fence) = 0;
  virtual void wait(Fence& fence) = 0;
  virtual void synchronize() = 0;
  virtual Stamp stamp() = 0;
};

// A matrix that is one for each head, which multiplies only that head's part of the input.
struct ByHead {
  int rows = 0;                         // of each head's matrix; 0 for an ordinary matrix
  int input_stride = 0;                 // from row to row of the input
  int input_step = 0, output_step = 0;  // from head to head
};

// The activations that the following products multiply. They must not change until the last of those.
struct Input {
  const float* values = nullptr;  // [row][width]
  int width = 0;
  const float* norm = nullptr;  // if set: RMS-normalise, then scale by these weights
  float norm_epsilon = 0;
  const float* up = nullptr;  // if set: silu(values) * up
  bool logit_rows_only = false;
  // The outputs of all the products together. Kernels are chosen by this and never by the rows of one
  // product, so that how the matrices are cut over the tiers changes no bit of the result.
  int total_outputs = 0;
  bool clamped = false;  // see kGateLimit
  ByHead by_head = {};   // if set, `width` is a head's
  // One of these functions of the values, without an `up` or a `norm`.
  bool silu = false, squared_relu = false;
};

// Some rows of one matrix, times the input.
struct Product {
  const uint8_t* weights = nullptr;  // 16-byte aligned
  WeightType type = WeightType::F32;
  int rows = 0;
  const float* bias = nullptr;
  float* out = nullptr;  // [input row][out_stride]
  int out_stride = 0;
  bool accumulate = false;
  float scale = 1;    // of all its weights
  int first_row = 0;  // within its matrix

  // Of a matrix by head: where one of the matrix's rows goes, counted from `out`.
  NTX_INLINE int column(const ByHead& by_head, int row) const {
    return row / by_head.rows * by_head.output_step + row % by_head.rows - first_row;
  }
};

// Added to the scores. Rows are in chains, so a distance in slots is one in positions.
struct DistanceBias {
  const float* states = nullptr;  // [row][head][rank]
  const float* table = nullptr;   // [distance][rank]
  int rank = 0, reach = 0;        // the rank is a multiple of 4. From `reach` on there is no bias

  // `query` counts through the heads of all rows.
  NTX_INLINE float of(size_t query, int distance) const {
    if (distance < 0 || distance >= reach) return 0;
    const float *own = states + query * rank, *by = table + distance * rank;
    float sums[4] = {};
    for (int at = 0; at < rank; at += 4) {
      NTX_UNROLL for (int i = 0; i < 4; ++i) sums[i] += own[at + i] * by[at + i];
    }
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }
};

// Normalises and rotates queries and keys, stores keys and values, then attends.
struct Attention {
  KvShape shape;
  int group = 0;
  size_t layer_offset = 0;  // in each of the group's pages
  Rope rope;
  float scale = 0, norm_epsilon = 0;
  float* qkv = nullptr;  // [row][qkv_width]; overwritten
  const float *query_norm = nullptr, *key_norm = nullptr;
  // For each head, a score that takes its share of the softmax and adds nothing.
  const float* sinks = nullptr;
  float* out = nullptr;         // [row][query_width]
  float* log_totals = nullptr;  // if set, [row][head]: the logarithm of the softmax's denominator
  uint8_t* staging = nullptr;   // for GroupPass::staged
  BlockChoice selection;
  bool only_stores = false;
  bool exact = false;       // see Demands
  bool only_reads = false;  // an earlier layer has stored the keys and values
  int sink_stride = 0;      // from row to row, if each has its own
  DistanceBias bias = {};
  Listing listing = {};

  // Where RoPE's part of a head starts.
  NTX_INLINE int first_rotated() const { return shape.latent ? shape.head_size - 2 * rope.pairs : 0; }
};

// Two ranges that trade their contents. All three numbers are multiples of 16.
struct Exchange {
  uint8_t *first, *second;
  size_t bytes;
};

// Pinned memory in which the device hands an input to the CPU and gets products back. Each side sets its
// flag to the ticket when its data is complete.
struct Mailbox {
  static constexpr int kOutputAlignment = 256;

  uint32_t *sent = nullptr, *answered = nullptr;
  uint32_t ticket = 0;
  float* input = nullptr;    // the rows' raw values, then those of `up`
  float* outputs = nullptr;  // for each row, the products one after another, each padded to kOutputAlignment

  static int output_stride(std::span<const Product> products) {
    int stride = 0;
    for (const Product& product : products) stride += round_up(product.rows, kOutputAlignment);
    return stride;
  }
};

constexpr int kNotFinite = -1;

// One model's kernels and their scratch memory. Operations go to queue(), in order.
class Executor {
 public:
  virtual ~Executor() = default;
  virtual Queue& queue() = 0;
  // A pass fails if the device has to wait longer than this for the CPU.
  virtual void set_patience(std::chrono::milliseconds /*patience*/) {}

  // Before a pass: as much of the device's memory as Device::pass_scratch_bytes asks for its rows.
  virtual void set_pass_scratch(std::span<uint8_t> /*memory*/) {}

  // Calls `operations` and waits for them. With `repeatable`, they depend on nothing but the kind and shape
  // of the pass, and the executor may replay a recording instead. `meanwhile` is called once they are queued.
  // What it queues is never recorded, and is waited for too. A pass without rows may only be queued.
  virtual void run(const Pass& pass, bool repeatable, const std::function<void()>& operations,
                   const std::function<void()>& meanwhile) = 0;

  // `rows` are among Pass::embeddings.
  virtual void embed(RowRange rows, WeightType type, int width, float scale, float* out) = 0;
  // In order. They are a chain: see RowChain.
  virtual void compute_rows(std::span<const RowWork> chain) = 0;
  virtual void set_input(const Input& input) = 0;
  virtual void multiply(std::span<const Product> products) = 0;
  virtual void send_input(const Mailbox& mailbox) = 0;
  // Later operations wait until the CPU has answered.
  virtual void receive_outputs(const Mailbox& mailbox, std::span<const Product> products) = 0;
  virtual void attend(const Attention& attention) = 0;
  // Waits for the CPU's attention over other keys, [row][query_width] and then its log_totals, and mixes it
  // in.
  virtual void join_attention(const Attention& attention, const Mailbox& mailbox) = 0;
  // Writes each logit row's likeliest token, or kNotFinite, to pinned host memory.
  virtual void find_best(const float* logits, int* best) = 0;
  // Only for a device with memory of its own.
  virtual void draw(std::span<const DrawJob> /*jobs*/, int /*vocab_size*/) {
    throw std::logic_error("this back end leaves draws to the host's sampler");
  }

  virtual void select_blocks(const Indexing& indexing) = 0;
  virtual void pool_blocks(const Pooling& pooling) = 0;
  virtual void choose_entries(const Choosing& choosing) = 0;

  // Recurrent layers. A pass without rows replays guesses.
  virtual void convolve(const Convolution& convolution) = 0;
  virtual void apply_delta_rule(const DeltaRule& rule) = 0;
  virtual void keep(const Keeping& keeping) = 0;

  // Mixtures. `values` has the pass's rows.
  virtual void route(const float* values, int width, int experts, std::span<const Router> routers) = 0;
  virtual void expand(const ExpertWork& work, std::span<const ExpertJob> jobs) = 0;
  virtual void contract(const ExpertWork& work, std::span<const ExpertJob> jobs) = 0;
  virtual void combine(const Combination& combination) = 0;
  // Null where the host chooses from the router's logits.
  virtual DeviceRouting* routing() { return nullptr; }
  // Copies to pinned memory, and then sets the flag.
  virtual void post(std::span<const Transfer> transfers, Flag flag) = 0;
  // Waits for the flag, if there is one, and then copies from pinned memory.
  virtual void collect(Flag flag, std::span<const Transfer> transfers) = 0;

  // Between passes, and in order.
  virtual void move_slots(const KvShape& shape, int layers, std::span<const SlotMove> moves) = 0;
  virtual void exchange(const Exchange& exchange) = 0;
  // Between passes: fills in lists in pinned memory. False where the logits are as near as a list would be.
  virtual bool shortlist(std::span<Shortlist> /*lists*/) { return false; }
};

class Device {
 public:
  virtual ~Device() = default;
  virtual std::string name() const = 0;
  // Whether its memory is the host's, so that it can compute on tiers B and C where they lie.
  virtual bool is_host() const = 0;

  // Zeroed, and aligned to at least 256 bytes.
  virtual std::unique_ptr<Memory> allocate(size_t bytes) = 0;
  // Lets queues and kernels reach host memory at its own address. The range is page-aligned.
  virtual std::unique_ptr<Memory> pin(uint8_t* host, size_t bytes) = 0;
  // Zeroed host memory, from a device that can pin no other, as under WSL2. Null from any other device.
  virtual std::unique_ptr<Memory> allocate_pinned(size_t /*bytes*/) { return nullptr; }
  virtual std::unique_ptr<Queue> create_queue() = 0;
  // For copies that stand for the link's speed.
  virtual std::unique_ptr<Queue> create_link_queue() { return create_queue(); }
  // Bytes a second that kernels which read weights over the link must keep to. 0 for no limit.
  virtual double link_pace() const { return 0; }
  virtual std::unique_ptr<Fence> create_fence() = 0;

  // What an executor allocates on the device. Throws if the device cannot run such a model.
  virtual size_t scratch_bytes(const Demands& demands) const = 0;
  // What it is given besides, for passes of up to so many rows. Nothing there outlasts an operation.
  virtual size_t pass_scratch_bytes(const Demands& /*demands*/, int /*rows*/) const { return 0; }
  virtual std::unique_ptr<Executor> create_executor(const Demands& demands) = 0;

  struct Capacity {
    size_t free = 0, total = 0;
  };
  // Zero for a device without memory of its own.
  virtual Capacity capacity() const = 0;
  // Tells this device apart among the host's: a GPU's PCI address.
  virtual std::string address() const = 0;
};

}  // namespace ntx
