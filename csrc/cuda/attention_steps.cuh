// For attention.cu: how a block's keys and values reach shared memory, a step at a time.
#pragma once

#include "cuda/attention_task.cuh"
#include "quant/words.h"

namespace ntx::cuda {
namespace {

// Two of the four int8 in `quants`, as halves times `scales`. Under the exponent of 1024, a byte is an
// integer.
__device__ __forceinline__ uint32_t widen_pair(uint32_t quants, uint32_t selector, uint32_t scales) {
  const uint32_t raised = pick_bytes(quants ^ 0x80808080u, 0x64646464u, selector);
  return fused_halves(subtract_halves(raised, 0x64806480u), scales, 0);
}

// A step's keys in shared memory, or its values. A key's units of 16 bytes are shuffled against conflicts.
// Padding would do that too, but a copy that shifts a sector by half of its size fetches it twice.
template <int Size, int Keys, bool Quantized>
struct StepLayout {
  static constexpr int kKeyBytes = Quantized ? Size : 2 * Size;
  static constexpr int kScales = Quantized ? Size / KvShape::kGroup : 0;  // of a key; they follow all keys
  static constexpr int kScalesAt = Keys * kKeyBytes, kBytes = kScalesAt + Keys * 2 * kScales;

  static __device__ __forceinline__ unsigned offset(unsigned key, unsigned unit) {
    return key * kKeyBytes + 16 * (unit ^ (kKeyBytes < 128 ? key / 2 % 4 : key % 8));
  }
  // So many octets of keys and units further. Those must share no bit with the first unit's number.
  static __device__ __forceinline__ unsigned beyond(unsigned offset, int octets, int units) {
    return (offset ^ units % 8 * 16) + units / 8 * 128 + octets * 8 * kKeyBytes;
  }
};

// Keys come first in shared memory, and values follow.
template <int Size, int Keys, bool Quantized>
class StepFetcher : public StepLayout<Size, Keys, Quantized> {
  using Layout = StepLayout<Size, Keys, Quantized>;
  using Layout::kKeyBytes, Layout::kScales, Layout::kScalesAt;
  static constexpr int kPages = Keys / kPageSize, kTileBytes = kPageSize * (kKeyBytes + 2 * kScales);

 public:
  struct Step {
    int number;
    PageAddress pages[kPages];
  };

  __device__ __forceinline__ StepFetcher(const AttentionArguments& arguments, int first_seen,
                                         const RowView& last)
      : arguments_(arguments), first_(first_seen), last_(last.slot), table_(last.table) {}

  static __device__ __forceinline__ uint8_t* place(bool of_values) {
    return shared_memory() + of_values * Layout::kBytes;
  }
  __device__ __forceinline__ bool is_seen(int slot) const {
    return unsigned(slot - first_) <= unsigned(last_ - first_);
  }

  // Apart from fetching, so that other work can hide its loads. Any number will do.
  __device__ __forceinline__ Step locate(int number) const {
    Step step{number, {}};
    NTX_UNROLL for (int page = 0; page < kPages; ++page) {
      const unsigned slot = greater(first_, lesser(number * Keys + page * kPageSize, last_));
      step.pages[page] = arguments_.pass.pages[table_ + int(slot / kPageSize)];
    }
    return step;
  }

  // Slots that no row sees become zeros: they may have no page, and what they hold need not even be finite.
  __device__ __forceinline__ void fetch(bool of_values, const Step& step, int end) const {
    constexpr int kUnits = kKeyBytes / 16, kKeysAtOnce = kThreads / kUnits;
    constexpr int kScaleBytes = kPageSize * 2 * kScales;
    uint8_t* to = place(of_values);
    if (step.number < end) {
      NTX_UNROLL for (int page = 0; page < kPages; ++page) {
        const uint8_t* from = tile(step.pages[page], of_values) + 16 * threadIdx.x;
        NTX_UNROLL for (int at = 0; at < kPageSize; at += kKeysAtOnce) {
          const unsigned key = page * kPageSize + at + threadIdx.x / kUnits;
          copy_async(to + Layout::offset(key, threadIdx.x % kUnits), from + at * kKeyBytes,
                     is_seen(step.number * Keys + key));
        }
        if (Quantized && int(16 * threadIdx.x) < kScaleBytes)
          copy_async(to + kScalesAt + page * kScaleBytes + 16 * threadIdx.x, from + kPageSize * Size, true);
      }
    }
    commit_copies();
  }

  // Brings a step to L2, which is safe while an earlier kernel still writes some of it.
  __device__ __forceinline__ void warm(const Step& step) const {
    NTX_UNROLL for (int i = 0; i < 2 * kPages; ++i) prefetch_all(tile(step.pages[i / 2], i % 2), kTileBytes);
  }

  // The block writes a quantised step that has arrived as halves.
  __device__ __forceinline__ void widen(bool of_values, int number, uint8_t* to) const {
    constexpr int kUnits = Size / 8;
    const uint8_t* from = place(of_values);
    const int unit = threadIdx.x % kUnits;
    NTX_UNROLL for (int at = 0; at < Keys; at += kThreads / kUnits) {
      const int key = at + threadIdx.x / kUnits;
      const uint2 quants = reinterpret_cast<const uint2*>(from + Layout::offset(key, unit / 2))[unit % 2];
      const uint32_t scale = reinterpret_cast<const uint16_t*>(from + kScalesAt)[key * kScales + unit / 4];
      const uint32_t by = scale * (is_seen(number * Keys + key) ? 0x10001u : 0);
      *reinterpret_cast<uint4*>(to + StepLayout<Size, Keys, false>::offset(key, unit)) = {
          widen_pair(quants.x, 0x4140, by), widen_pair(quants.x, 0x4342, by),
          widen_pair(quants.y, 0x4140, by), widen_pair(quants.y, 0x4342, by)};
    }
  }

 private:
  __device__ __forceinline__ const uint8_t* tile(PageAddress page, bool of_values) const {
    const Attention& attention = arguments_.attention;
    return page.layer(attention.layer_offset) +
           ((of_values ? attention.shape.kv_heads : 0) + blockIdx.y) * kTileBytes;
  }

  const AttentionArguments& arguments_;
  const int first_, last_, table_;
};

}  // namespace
}  // namespace ntx::cuda
