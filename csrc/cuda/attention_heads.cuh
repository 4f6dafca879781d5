// For attention.cu: rotating a row's heads, and storing its keys and values.
#pragma once

#include "base/half.h"
#include "cuda/attention_task.cuh"

namespace ntx::cuda {
namespace {

// One warp normalises and rotates heads of a row. Loading is apart from the rest, so that loads can overlap.
template <int Size>
class Rotator {
  static constexpr int kEach = Size / 2 / kWarp;

 public:
  struct Head {
    float x[kEach], y[kEach];
  };

  __device__ __forceinline__ Rotator(const AttentionArguments& arguments, int row, const float* norm)
      : attention_(arguments.attention), normalizes_(norm) {
    const Rope& rope = attention_.rope;
    const Rotation* rotations = arguments.pass.rotations + row * arguments.pass.row_rotations + rope.first;
    NTX_UNROLL for (int i = 0; i < kEach; ++i) by_[i] =
        pair(i) < rope.pairs ? rotations[pair(i)] : Rotation{1, 0};
    if (norm) norm_ = load(norm);
  }

  __device__ __forceinline__ Head load(const float* values) const {
    Head head;
    NTX_UNROLL for (int i = 0; i < kEach; ++i) head.x[i] = values[first(i)], head.y[i] = values[second(i)];
    return head;
  }

  // Gives each element to put(index, value). Its sums are written out, so that every kernel rounds alike.
  template <class Put>
  __device__ __forceinline__ void rotate(Head head, Put put) const {
    auto& [x, y] = head;
    if (normalizes_) {
      float squares = 0;
      NTX_UNROLL for (int i = 0; i < kEach; ++i) squares = fmaf(x[i], x[i], fmaf(y[i], y[i], squares));
      const float factor = inverse_rms(warp_sum(squares), Size, attention_.norm_epsilon);
      NTX_UNROLL for (int i = 0; i < kEach; ++i) x[i] *= factor * norm_.x[i], y[i] *= factor * norm_.y[i];
    }
    NTX_UNROLL for (int i = 0; i < kEach; ++i) {
      put(first(i), fmaf(x[i], by_[i].cos, -y[i] * by_[i].sin));
      put(second(i), fmaf(x[i], by_[i].sin, y[i] * by_[i].cos));
    }
  }

 private:
  static __device__ __forceinline__ int pair(int i) { return lane_index() + i * kWarp; }
  __device__ __forceinline__ bool apart(int i) const {
    return attention_.rope.split_halves && pair(i) < attention_.rope.pairs;
  }
  __device__ __forceinline__ int first(int i) const { return pair(i) * (apart(i) ? 1 : 2); }
  __device__ __forceinline__ int second(int i) const {
    return first(i) + (apart(i) ? attention_.rope.pairs : 1);
  }

  const Attention& attention_;
  const bool normalizes_;
  Rotation by_[kEach];
  Head norm_{};
};

template <int Size, class Put>
__device__ __forceinline__ void rotate_head(const AttentionArguments& arguments, int row, const float* head,
                                            const float* norm, Put put) {
  const Rotator<Size> rotator(arguments, row, norm);
  rotator.rotate(rotator.load(head), put);
}

// One warp stores a row's key, or its value, for one KV head.
template <int Size>
__device__ __forceinline__ void store_in_cache(const AttentionArguments& arguments, int row,
                                               const RowView& view, int kv_head, bool is_key) {
  const Attention& attention = arguments.attention;
  const KvShape& shape = attention.shape;
  float* head = attention.qkv + size_t(row) * shape.qkv_width() + shape.first_key() +
                (is_key ? 0 : shape.kv_width()) + kv_head * Size;
  uint8_t* tile = arguments.tile(view, view.own_slot(), kv_head, !is_key);
  const int start = view.own_slot() % kPageSize * Size;
  uint16_t* halves = reinterpret_cast<uint16_t*>(tile) + start;
  if (shape.quantized) {
    static_assert(KvShape::kGroup == kWarp);
    if (is_key)
      rotate_head<Size>(arguments, row, head, attention.key_norm,
                        [&](int i, float value) { head[i] = value; });
    __syncwarp();
    NTX_UNROLL for (int i = 0; i < Size; i += kWarp) {
      const float value = head[i + lane_index()], peak = warp_max(fabsf(value));
      tile[start + i + lane_index()] = quantize_kv(value, peak);
      // A maximum drops NaN, which must reach the logits.
      const float scale = peak / 127 + warp_sum(value * 0);
      if (lane_index() == 0) shape.scales(tile)[(start + i) / kWarp] = float_to_half(scale);
    }
  } else if (is_key) {
    rotate_head<Size>(arguments, row, head, attention.key_norm,
                      [&](int i, float value) { halves[i] = float_to_half(value); });
  } else {
    NTX_UNROLL for (int i = 0; i < Size / 2; i += kWarp) {
      const float2 two = reinterpret_cast<const float2*>(head)[i + lane_index()];
      reinterpret_cast<uint32_t*>(halves)[i + lane_index()] = pack_halves(two.x, two.y);
    }
  }
}

}  // namespace
}  // namespace ntx::cuda
