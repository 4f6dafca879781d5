// AVX2's dot products for a few rows, in the formats whose weights are slow to put in order.
//
// The weights stay where shifts and masks leave them, and the activations are reordered to match. A lane has
// 16 weights, which it takes in four steps of four. So half a span needs only one conversion to floats.
#pragma once

#include <array>
#include <type_traits>

#include "cpu/simd_folding.h"
#include "cpu/simd_span.h"

namespace ntx::cpu {
namespace {

#ifndef __AVX512VNNI__

constexpr int kSteps = 4, kHalfSpan = kSpan / 2;

// Half a span.
struct Steps {
  Ints quants[kSteps];
  Ints signs[kSteps];  // with kMagnitudes: negative where the weight is, and never zero
};

// How a format's bytes become Steps:
//
//   kMagnitudes         whether the quants come without kZero and without their signs
//   weight(step, byte)  which of a lane's 16 that is
//   half(which)         with a codebook, half(which, codes)
template <class F>
struct PackedSpan {};

template <class F>
concept HasPackedSpan = requires { PackedSpan<F>::kMagnitudes; };

NTX_INLINE Ints load_apart(const void* low, const void* high) {
  return _mm256_loadu2_m128i(static_cast<const __m128i*>(high), static_cast<const __m128i*>(low));
}
template <int Bits>
NTX_INLINE VectorBytes nth_field(Ints bytes, int which) {
  return VectorBytes{bytes}.field<Bits>(Bits * which);
}

template <>
struct PackedSpan<format::Q2_0> {
  static constexpr bool kMagnitudes = false;
  static constexpr int weight(int step, int byte) { return 4 * byte + step; }
  const uint8_t* blocks;

  NTX_INLINE Steps half(int which) const {
    constexpr int kBytes = format::Q2_0::kBytes;
    const uint8_t* first = blocks + 2 * which * kBytes + 2;
    const Ints pairs = load_apart(first, first + kBytes);
    Steps steps;
    NTX_UNROLL for (int step = 0; step < kSteps; ++step) steps.quants[step] = nth_field<2>(pairs, step).bytes;
    return steps;
  }
};

template <>
struct PackedSpan<format::NVFP4> {
  static constexpr bool kMagnitudes = false;
  static constexpr int weight(int step, int byte) { return 4 * step + byte; }
  const uint8_t* blocks;

  NTX_INLINE Steps half(int which) const {
    constexpr int kBytes = format::NVFP4::kBytes;
    const uint8_t* first = blocks + 2 * which * kBytes + 4;
    const Floats front = Floats(load_apart(first, first + kBytes)),
                 back = Floats(load_apart(first + 16, first + kBytes + 16));
    const Floats words[] = {_mm256_shuffle_ps(front, back, 0x88), _mm256_shuffle_ps(front, back, 0xdd)};
    Steps steps;
    NTX_UNROLL for (int step = 0; step < kSteps; ++step) {
      steps.quants[step] = nth_field<4>(Ints(words[step % 2]), step / 2).look_up(format::fp4_levels()).bytes;
    }
    return steps;
  }
};

// kCodeTable with three zeros around each code. Eight bytes that hold a code then hold no other, wherever in
// them it lies, so one instruction both fetches a code and puts it in its place among four.
template <class F>
alignas(64) constexpr auto kSpacedCodes = [] {
  std::array<uint16_t, 4 * F::Book::kEntries + 3> table{};
  for (int entry = 0; entry < F::Book::kEntries; ++entry) table[4 * entry + 3] = kCodeTable<F>[entry];
  return table;
}();

// The codes of consecutive blocks. A load waits long for a store of another width, so the indices are
// stored two blocks before their turn and the codes one.
template <class F>
class CodeStream {
 public:
  static constexpr int kRunEntries = 8 / F::Book::kWidth;  // in a run of eight weights

  NTX_INLINE CodeStream(const uint8_t* first, const uint8_t* end) : last_(end - F::kBytes) {
    for (int half = 0; half < 2; ++half) {
      store_indices(first, half);
      look_up(half);
      store_indices(lesser(first + F::kBytes, last_), half);
    }
  }

  // Of one entry of each run.
  NTX_INLINE Ints codes(int half, int entry) const { return load_ints(codes_[half][entry]); }

  // Moves this half on from `block` to the next.
  NTX_INLINE void advance(const uint8_t* block, int half) {
    look_up(half);
    store_indices(lesser(block + 2 * F::kBytes, last_), half);
  }

 private:
  static constexpr int kHalfEntries = kShorts * kRunEntries;

  NTX_INLINE void store_indices(const uint8_t* block, int half) {
    NTX_UNROLL for (int first = 0; first < kHalfEntries; first += kShorts) {
      const Shorts found = Fields<F>::indices(block, half * kHalfEntries + first);
      memcpy(indices_[half] + first, &found, sizeof found);
    }
    asm("" : "+m"(indices_[half]));  // loads are cheaper than the extractions that GCC would make of them
  }

  NTX_INLINE void look_up(int half) {
    NTX_UNROLL for (int run = 0; run < kShorts; run += 4) {
      uint64_t four[kRunEntries] = {};
      uint32_t pair = 0;  // of indices, which share a load, since the number of loads sets the pace
      NTX_UNROLL for (int i = 0; i < 4 * kRunEntries; ++i) {
        if (i % 2 == 0) {
          memcpy(&pair, indices_[half] + run * kRunEntries + i, sizeof pair);
          asm("" : "+r"(pair));  // or GCC would load it twice
        }
        const size_t index = i % 2 ? size_t(pair) >> 16 : size_t(pair) & 0xffff;
        uint64_t placed;
        memcpy(&placed, kSpacedCodes<F>.data() + 4 * index + 3 - i / kRunEntries, sizeof placed);
        four[i % kRunEntries] |= placed;
        asm("" : "+r"(four[i % kRunEntries]));  // or GCC would do this in vectors
      }
      NTX_UNROLL for (int entry = 0; entry < kRunEntries; ++entry) {
        memcpy(codes_[half][entry] + run, &four[entry], sizeof(uint64_t));
      }
    }
  }

  alignas(Ints) uint16_t indices_[2][kHalfEntries];
  alignas(Ints) uint16_t codes_[2][kRunEntries][kShorts];
  const uint8_t* last_;
};

struct NoCodes {
  NoCodes(const uint8_t*, const uint8_t*) {}
};
template <class F>
using CodesIfAny = std::conditional_t<F::kCoded, CodeStream<F>, NoCodes>;

// Each 16 bits of a register stand for a run of eight weights, of which a step takes two.
template <class F>
  requires(F::kCoded)
struct PackedSpan<F> {
  static constexpr bool kMagnitudes = F::kSigns;
  static constexpr int weight(int step, int byte) { return byte / 2 * 8 + 2 * step + byte % 2; }

  NTX_INLINE explicit PackedSpan(const uint8_t* block) {
    Ints even = _mm256_permute4x64_epi64(Ints(Fields<F>::signs(block)), 0xd8), odd = even;
    if constexpr (F::kSigns) {
      // The odd bits of each byte get the signs of the four steps, and bit 0 keeps it from being zero.
      even = _mm256_add_epi8(even, even) | _mm256_set1_epi8(1);
      odd |= _mm256_set1_epi8(1);
    }
    signs_[0] = _mm256_unpacklo_epi8(even, odd), signs_[1] = _mm256_unpackhi_epi8(even, odd);
  }

  NTX_INLINE Steps half(int which, const CodeStream<F>& stream) const {
    Steps steps;
    NTX_UNROLL for (int step = 0; step < kSteps; ++step) {
      const int nibble = step / kNibbleSteps;
      const Ints nibbles = nth_field<4>(stream.codes(which, nibble / 2), nibble % 2).bytes;
      steps.quants[step] = shuffle_bytes(load_ints(kNibbleQuants[step % kNibbleSteps].data()), nibbles);
      if constexpr (F::kSigns) {
        steps.signs[step] = _mm256_slli_epi16(signs_[which], 6 - 2 * step);
      } else {
        steps.quants[step] = _mm256_sub_epi8(steps.quants[step], signs_[which]);
      }
    }
    return steps;
  }

 private:
  static constexpr int kLevelBits = 16 / F::Book::kWidth, kNibbleSteps = 4 / kLevelBits;

  // What a nibble of a code stands for, in each step that it serves.
  static constexpr auto kNibbleQuants = [] {
    std::array<std::array<uint8_t, sizeof(Ints)>, kNibbleSteps> tables{};
    for (int step = 0; step < kNibbleSteps; ++step) {
      for (size_t at = 0; at < sizeof(Ints); ++at) {
        const int number = at % 16 >> step * kLevelBits & ((1 << kLevelBits) - 1);
        tables[step][at] = uint8_t(F::level_quants() >> number % 8 * 8) - (kMagnitudes ? F::kZero : 0);
      }
    }
    return tables;
  }();

  Ints signs_[2];
};

// `input`, with a copy of its quants in `scratch` that is in the order of F's steps. With kExact, the
// copy is followed by what kZero adds to each lane's dot product, which magnitudes leave out.
template <class F>
Activations in_packed_order(Activations input, Scratch scratch) {
  constexpr Shorts kOrder = generate_shorts([](int lane) {
    const int step = lane / 2 % kSteps, byte = lane % 2 * 2;
    return PackedSpan<F>::weight(step, byte) | PackedSpan<F>::weight(step, byte + 1) << 8;
  });
  for (size_t at = 0; !scratch.is_prepared && at < size_t(input.rows) * input.stride; at += kHalfSpan) {
    Ints lanes[4];
    NTX_UNROLL for (int i = 0; i < 4; ++i) {
      const int8_t* from = input.quants + at + 16 * i;
      lanes[i] = shuffle_bytes(load_apart(from, from + kHalfSpan / 2), Ints(kOrder));
    }
    const Ints front[] = {_mm256_unpacklo_epi32(lanes[0], lanes[1]),
                          _mm256_unpackhi_epi32(lanes[0], lanes[1])};
    const Ints back[] = {_mm256_unpacklo_epi32(lanes[2], lanes[3]),
                         _mm256_unpackhi_epi32(lanes[2], lanes[3])};
    Ints* steps = reinterpret_cast<Ints*>(scratch.bytes + at);
    NTX_UNROLL for (int i = 0; i < 2; ++i) {
      steps[2 * i] = _mm256_unpacklo_epi64(front[i], back[i]);
      steps[2 * i + 1] = _mm256_unpackhi_epi64(front[i], back[i]);
    }
    if constexpr (kExact && PackedSpan<F>::kMagnitudes) {
      DotSum<F::kBits, kSteps> zeros;
      NTX_UNROLL for (int step = 0; step < kSteps; ++step)
          zeros.add(step, _mm256_set1_epi8(F::kZero), steps[step]);
      reinterpret_cast<Ints*>(scratch.bytes + size_t(input.rows) * input.stride)[at / kHalfSpan] = zeros.wide;
    }
  }
  input.quants = reinterpret_cast<int8_t*>(scratch.bytes);
  return input;
}

// As dot_row, with `input` from in_packed_order(). `codes` moves on to the next row.
template <class F, int Tokens>
NTX_INLINE void dot_packed_row(const uint8_t* row, const uint8_t* soon, const Activations input,
                               CodesIfAny<F>& codes, float (&out)[Tokens]) {
  constexpr int kParts = Span<F>::kParts;
  constexpr bool kMagnitudes = PackedSpan<F>::kMagnitudes;
  const size_t groups = input.stride / kGroup;
  Floats sums[Tokens] = {}, offset_sums[Tokens] = {};
  uint8_t spare[Span<F>::kBytes];

  for (size_t index = 0; index < groups / 8; ++index) {
    const Span<F> span(F::kCoded ? row + index * F::kBytes : span_blocks<F>(row, index, input.width, spare));
    const PackedSpan<F> packed{span.blocks};
    prefetch_span<F>(soon + index * Span<F>::kBytes);
    [[maybe_unused]] Ints first_dots[Tokens];
    NTX_UNROLL for (int half = 0; half < 2; ++half) {
      Steps steps;
      if constexpr (F::kCoded) {
        steps = packed.half(half, codes);
      } else {
        steps = packed.half(half);
      }
      NTX_UNROLL for (int token = 0; token < Tokens; ++token) {
        const size_t group = token * groups + 8 * index;
        const int8_t* quants = input.quants + group * kGroup + half * kHalfSpan;
        DotSum<F::kBits - kMagnitudes, kSteps> dot;
        NTX_UNROLL for (int step = 0; step < kSteps; ++step) {
          const Ints activations = load_ints(quants + step * sizeof(Ints));
          dot.add(step, steps.quants[step],
                  kMagnitudes ? _mm256_sign_epi8(activations, steps.signs[step]) : activations);
        }
        const Floats input_scales = load(input.scales + group);
        const auto add_offsets = [&](Floats& sum) {
          const float* input_sums =
              kParts == 1 ? input.sums_32 + group : input.sums_16 + 2 * group + 8 * half;
          sum = fused(span.offsets[half % kParts], load(input_sums), sum);
        };
        if constexpr (kExact) {
          Ints dots = dot.wide;
          const Ints* zeros = reinterpret_cast<const Ints*>(input.quants + size_t(Tokens) * input.stride);
          if (kMagnitudes) dots = _mm256_add_epi32(dots, zeros[group / 4 + half]);
          if (kParts == 1 && half == 0) {
            first_dots[token] = dots;
            continue;
          }
          if (kParts == 1) dots = _mm256_permute4x64_epi64(_mm256_hadd_epi32(first_dots[token], dots), 0xd8);
          const Floats by_part = kParts == 1 ? input_scales : spread<2>(input_scales, 4 * half);
          add_offsets(sums[token]);
          sums[token] = fused(_mm256_cvtepi32_ps(dots), by_part * span.scales[half % kParts], sums[token]);
        } else {
          const Floats scales = kParts == 1 ? spread<2>(input_scales * span.scales[0], 4 * half)
                                            : spread<2>(input_scales, 4 * half) * span.scales[half % kParts];
          sums[token] = fused(dot.total(), scales, sums[token]);
          if (!kMagnitudes && half < kParts) add_offsets(offset_sums[token]);
        }
      }
      if constexpr (F::kCoded) codes.advance(span.blocks, half);
    }
  }
  NTX_UNROLL for (int token = 0; token < Tokens; ++token) out[token] =
      kExact ? sum_in_order(sums[token]) : sum_lanes(sums[token] + offset_sums[token]);
}

#endif

}  // namespace
}  // namespace ntx::cpu
