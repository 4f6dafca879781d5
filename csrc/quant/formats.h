// GGUF's block formats, described once for every back end.
//
// A row is a run of blocks, and a block is one or eight groups of 32 weights. In every quantised format
//
//   weight = d * scale * (quant - kZero) + kMinSign * dmin * min
//
// where a quant is an unsigned byte, d and dmin are halves stored once a block, and scale and min are small
// integers stored once every kScaleSpan weights (or 1, in blocks of one group).
//
// quants<Bytes>(block, group) unpacks a group with the operations of WordBytes or its vector twin.
// scales(block, word) and mins(block, word) give four of those integers as bytes.
#pragma once

#include "quant/type.h"
#include "quant/words.h"

namespace ntx {

constexpr int kGroup = 32;

// Group 2 * pair + odd of a block. Kept apart, the two let a compiler share the work on a pair.
// A type of bytes that is wide enough for both has an `Odd` that stands for 0 and 1 at once.
template <class Bytes>
struct GroupIndex {
  unsigned pair;
  typename Bytes::Odd odd;
};

namespace format {

// Those of IQ4_NL and IQ4_XS, each plus 128.
NTX_INLINE Levels iq4_levels() { return {0x3f2d1801u, 0x766a5d4fu, 0xa6998d81u, 0xf1d9c5b5u}; }

template <int Weights, int Bytes, int Bits, int Zero>
struct Quantized {
  static constexpr bool kQuantized = true;
  static constexpr int kWeights = Weights, kBytes = Bytes, kBits = Bits, kZero = Zero;
  static constexpr int kGroups = Weights / kGroup;
  static constexpr int kAlign = lesser(Bytes & -Bytes, 16);  // of any block in an aligned matrix
  static constexpr int kScaleSpan = 32, kScaleZero = 0, kMinSign = 0;
  static constexpr int kD = 0;                // where d lies; dmin follows it
  static constexpr bool kPowerOfTwo = false;  // d is not a half, and power(block) gives it
};

struct Q4_0 : Quantized<32, 18, 4, 8> {
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes>) {
    return Bytes::template nibbles<2>(block + 2);
  }
};

struct Q4_1 : Quantized<32, 20, 4, 0> {
  static constexpr int kMinSign = 1;
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes>) {
    return Bytes::template nibbles<4>(block + 4);
  }
};

struct Q5_0 : Quantized<32, 22, 5, 16> {
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes>) {
    return Bytes::template nibbles<2>(block + 6) | Bytes::fifth_bits(load_words<1, 2>(block + 2).at[0]);
  }
};

struct Q5_1 : Quantized<32, 24, 5, 0> {
  static constexpr int kMinSign = 1;
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes>) {
    return Bytes::template nibbles<8>(block + 8) | Bytes::fifth_bits(load_words<1, 4>(block + 4).at[0]);
  }
};

struct Q8_0 : Quantized<32, 34, 8, 128> {
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes>) {
    return Bytes::template load<2>(block + 2).plus_128();
  }
};

struct IQ4_NL : Quantized<32, 18, 8, 128> {
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes>) {
    return Bytes::template nibbles<2>(block + 2).look_up(iq4_levels());
  }
};

struct MXFP4 : Quantized<32, 17, 5, 12> {
  static constexpr bool kPowerOfTwo = true;
  // The levels are twice the four-bit floats, plus 12.
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes>) {
    return Bytes::template nibbles<1>(block + 1).look_up(
        {0x0f0e0d0cu, 0x18141210u, 0x090a0b0cu, 0x00040608u});
  }
  static NTX_INLINE float power(const uint8_t* block) { return bits_as<float>(uint32_t(block[0]) << 23) / 2; }
};

struct Q2_K : Quantized<256, 84, 2, 0> {
  static constexpr int kScaleSpan = 16, kMinSign = -1, kD = 80;
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes> group) {
    return Bytes::template load<4>(block + 16 + group.pair / 2 * 32, group.pair % 2 * 4)
        .template field<2>(2 * group.odd);
  }
  static NTX_INLINE uint32_t scales(const uint8_t* block, unsigned word) {
    return load_words<1, 4>(block + 4 * word).at[0] & 0x0f0f0f0fu;
  }
  static NTX_INLINE uint32_t mins(const uint8_t* block, unsigned word) {
    return load_words<1, 4>(block + 4 * word).at[0] >> 4 & 0x0f0f0f0fu;
  }
};

struct Q3_K : Quantized<256, 110, 3, 4> {
  static constexpr int kScaleSpan = 16, kScaleZero = 32, kD = 108;
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes> group) {
    return Bytes::template load<2>(block + 32 + group.pair / 2 * 32, group.pair % 2 * 4)
               .template field<2>(2 * group.odd) |
           Bytes::template load<2>(block, 2 * group.pair).template field<1, 2>(group.odd);
  }
  static NTX_INLINE uint32_t scales(const uint8_t* block, unsigned word) {
    const uint32_t low = load_words<1, 2>(block + 96 + word % 2 * 4).at[0] >> (word / 2 * 4);
    const uint32_t high = load_words<1, 2>(block + 104).at[0] >> (word * 2);
    return (low & 0x0f0f0f0fu) | (high & 0x03030303u) << 4;
  }
};

// Q4_K and Q5_K start alike: d, dmin, then eight scales and eight mins of six bits in three words.
template <int Bytes, int Bits>
struct SixBitScales : Quantized<256, Bytes, Bits, 0> {
  static constexpr int kMinSign = -1;
  static NTX_INLINE uint32_t scales(const uint8_t* block, unsigned word) {
    const Words<4> head = load_words<4, 16>(block);
    return word == 0 ? head.at[1] & 0x3f3f3f3fu
                     : (head.at[3] & 0x0f0f0f0fu) | (head.at[1] >> 2 & 0x30303030u);
  }
  static NTX_INLINE uint32_t mins(const uint8_t* block, unsigned word) {
    const Words<4> head = load_words<4, 16>(block);
    return word == 0 ? head.at[2] & 0x3f3f3f3fu
                     : (head.at[3] >> 4 & 0x0f0f0f0fu) | (head.at[2] >> 2 & 0x30303030u);
  }
};

struct Q4_K : SixBitScales<144, 4> {
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes> group) {
    return Bytes::template load<16>(block + 16 + group.pair * 32).template field<4>(4 * group.odd);
  }
};

struct Q5_K : SixBitScales<176, 5> {
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes> group) {
    return Bytes::template load<16>(block + 48 + group.pair * 32).template field<4>(4 * group.odd) |
           Bytes::template load<16>(block + 16, 2 * group.pair).template field<1, 4>(group.odd);
  }
};

struct Q6_K : Quantized<256, 210, 6, 32> {
  static constexpr int kScaleSpan = 16, kD = 208;
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes> group) {
    const unsigned half = group.pair / 2, shift = group.pair % 2 * 4;
    return Bytes::template load<2>(block + 64 * half + 32 * group.odd, shift).template field<4>(0) |
           Bytes::template load<2>(block + 128 + 32 * half, shift).template field<2, 4>(2 * group.odd);
  }
  static NTX_INLINE uint32_t scales(const uint8_t* block, unsigned word) {
    return load_words<1, 2>(block + 192 + 4 * word).at[0];
  }
};

struct IQ4_XS : Quantized<256, 136, 8, 128> {
  static constexpr int kScaleZero = 32;
  template <class Bytes>
  static NTX_INLINE Bytes quants(const uint8_t* block, GroupIndex<Bytes> group) {
    return Bytes::template nibbles<8>(block + 8 + 32 * group.pair + 16 * group.odd).look_up(iq4_levels());
  }
  static NTX_INLINE uint32_t scales(const uint8_t* block, unsigned word) {
    const uint32_t low = load_u16(block + 4 + 2 * word), high = block[2 + word];
    return (low & 0xf) | (low & 0xf0) << 4 | (low & 0xf00) << 8 | (low & 0xf000) << 12 |  //
           (high & 0x3) << 4 | (high & 0xc) << 10 | (high & 0x30) << 16 | (high & 0xc0) << 22;
  }
};

template <int Bytes>
struct Floating {
  static constexpr bool kQuantized = false;
  static constexpr int kWeights = 1, kBytes = Bytes, kAlign = 16;
};

struct F32 : Floating<4> {
  static NTX_INLINE float value(const uint8_t* from) { return bits_as<float>(load_words<1, 4>(from).at[0]); }
};

struct F16 : Floating<2> {
  static NTX_INLINE float value(const uint8_t* from) { return half_to_float(load_u16(from)); }
};

struct BF16 : Floating<2> {
  static NTX_INLINE float value(const uint8_t* from) {
    return bits_as<float>(uint32_t(load_u16(from)) << 16);
  }
};

}  // namespace format

// Calls visit(Format{}). Returns false for a type that we do not know.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
NTX_INLINE bool with_format(WeightType type, Visitor&& visit) {
#define NTX_FORMAT(name)   \
  case WeightType::name:   \
    visit(format::name{}); \
    return true
  switch (type) {
    NTX_FORMAT(F32);
    NTX_FORMAT(F16);
    NTX_FORMAT(BF16);
    NTX_FORMAT(Q4_0);
    NTX_FORMAT(Q4_1);
    NTX_FORMAT(Q5_0);
    NTX_FORMAT(Q5_1);
    NTX_FORMAT(Q8_0);
    NTX_FORMAT(Q2_K);
    NTX_FORMAT(Q3_K);
    NTX_FORMAT(Q4_K);
    NTX_FORMAT(Q5_K);
    NTX_FORMAT(Q6_K);
    NTX_FORMAT(IQ4_NL);
    NTX_FORMAT(IQ4_XS);
    NTX_FORMAT(MXFP4);
  }
#undef NTX_FORMAT
  return false;
}

struct BlockShape {
  int weights = 0, bytes = 0, align = 0;  // all zero for an unknown type

  NTX_INLINE bool quantized() const { return weights > 1; }
  NTX_INLINE size_t bytes_for(size_t count) const { return count / weights * bytes; }
};

NTX_INLINE BlockShape block_shape(WeightType type) {
  BlockShape shape;
  with_format(type, [&]<class F>(F) { shape = {F::kWeights, F::kBytes, F::kAlign}; });
  return shape;
}

}  // namespace ntx
