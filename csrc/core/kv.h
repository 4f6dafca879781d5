// How keys and values lie in memory.
#pragma once

#include "base/half.h"

namespace ntx {

constexpr int kPageSize = 32;  // KV slots in a page

// A tile is one KV head's keys, or its values, for the slots of one page. A layer's part of a page is its
// tiles of keys and then those of values. Attention reads them where they lie, in either format.
struct KvShape {
  static constexpr int kGroup = 32;  // a quantised tile has all its int8 values, then a half for each group

  int heads = 0, kv_heads = 0, head_size = 0;
  int window = 0;  // how many keys a row sees; 0 for all
  bool quantized = false;
  bool gated = false;   // in the input, each query is followed by as many values that attention leaves alone
  bool sparse = false;  // rows see only what an indexer chooses
  bool is_index = false;   // it holds an indexer's keys, and nothing attends to it
  bool latent = false;     // the keys serve as values too, and RoPE turns their ends
  bool both_ways = false;  // a row sees the later rows of its sequence too
  bool biased = false;     // scores get a bias by distance
  bool listed = false;     // rows attend to a Listing
  int block = 0;           // if set, it holds one entry for so many tokens: see core/pooling.h

  NTX_INLINE int heads_per_kv() const { return heads / kv_heads; }
  NTX_INLINE int query_width() const { return heads * head_size; }
  NTX_INLINE int kv_width() const { return kv_heads * head_size; }
  NTX_INLINE int query_stride() const { return gated ? 2 * head_size : head_size; }
  NTX_INLINE int first_key() const { return heads * query_stride(); }
  NTX_INLINE int value_heads() const { return latent ? 0 : kv_heads; }  // that are not keys
  NTX_INLINE int tiles() const { return kv_heads + value_heads(); }     // of a layer, in a page
  NTX_INLINE int qkv_width() const { return first_key() + tiles() * head_size; }

  NTX_INLINE int slots_per_key() const { return block > 0 ? lesser(block, kPageSize) : 1; }
  NTX_INLINE int tile_keys() const { return block > 0 ? kPageSize / slots_per_key() : kPageSize; }
  NTX_INLINE int tile_values() const { return tile_keys() * head_size; }
  NTX_INLINE int tile_bytes() const {
    return quantized ? tile_values() + tile_values() / kGroup * 2 : tile_values() * 2;
  }
  NTX_INLINE int tile_offset(int kv_head, bool of_values) const {
    return ((of_values ? value_heads() : 0) + kv_head) * tile_bytes();
  }
  // The same where attention reads, which is never blocks. That spares a kernel the divisions.
  NTX_INLINE int attended_offset(int kv_head, bool of_values) const {
    KvShape plain = *this;
    plain.block = 0;
    return plain.tile_offset(kv_head, of_values);
  }
  NTX_INLINE size_t layer_bytes() const { return size_t(tiles()) * tile_bytes(); }
  NTX_INLINE uint16_t* scales(uint8_t* tile) const {
    return reinterpret_cast<uint16_t*>(tile + tile_values());
  }
};

// `peak` is the largest magnitude in the value's group, whose scale is a 127th of it.
NTX_INLINE int8_t quantize_kv(float value, float peak) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low byte.
  return int8_t(bits_as<uint32_t>(value * (peak > 0 ? 127 / peak : 0) + 12582912.0f));
}

// Where a group of layers has one page.
class PageAddress {
 public:
  PageAddress() = default;
  // All of them, one after another.
  static PageAddress of_layers(uint8_t* first) { return PageAddress(reinterpret_cast<uintptr_t>(first)); }
  // A copy that is made anew for each layer.
  static PageAddress staged(uint8_t* copy) { return PageAddress(reinterpret_cast<uintptr_t>(copy) | 1); }

  NTX_INLINE uint8_t* layer(size_t offset) const {
    return reinterpret_cast<uint8_t*>(bits_ & 1 ? bits_ - 1 : bits_ + offset);
  }

 private:
  explicit PageAddress(uintptr_t bits) : bits_(bits) {}
  uintptr_t bits_;
};

// Of one slot, in all the tiles that a group of layers has in a page.
struct SlotMove {
  uint8_t *from, *to;
  int from_slot, to_slot;  // within the pages

  // One element, with its group's scale if it is the group's first.
  NTX_INLINE void apply(const KvShape& shape, int tile, int index) const {
    uint8_t *old_tile = from + size_t(tile) * shape.tile_bytes(),
            *new_tile = to + size_t(tile) * shape.tile_bytes();
    const int each = shape.slots_per_key();
    if ((from_slot + 1) % each != 0) return;  // an entry goes with its last token
    const int source = from_slot / each * shape.head_size + index,
              target = to_slot / each * shape.head_size + index;
    if (!shape.quantized) {
      reinterpret_cast<uint16_t*>(new_tile)[target] = reinterpret_cast<const uint16_t*>(old_tile)[source];
      return;
    }
    new_tile[target] = old_tile[source];
    if (index % KvShape::kGroup == 0)
      shape.scales(new_tile)[target / KvShape::kGroup] = shape.scales(old_tile)[source / KvShape::kGroup];
  }
};

}  // namespace ntx
