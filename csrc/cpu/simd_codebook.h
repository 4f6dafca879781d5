// Unpacking the formats that have a codebook, a whole block at a time.
//
// Gather instructions are not used: AMD's CPUs run them slowly, and so do many of Intel's since a fix of
// 2023.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "cpu/simd.h"
#include "quant/formats.h"

namespace ntx::cpu {
namespace {

using Shorts = uint16_t __attribute__((vector_size(sizeof(Ints))));
using EightWords = uint32_t __attribute__((vector_size(32)));
constexpr int kShorts = 2 * kLanes;

template <class Lane>
NTX_INLINE constexpr Shorts generate_shorts(Lane lane) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return Shorts{uint16_t(lane(I))...};
  }(std::make_index_sequence<kShorts>());
}

NTX_INLINE __m128i load_16(const uint8_t* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
NTX_INLINE EightWords load_32(const uint8_t* from) { return EightWords(VectorBytes::load<1>(from).bytes); }

#ifdef __AVX512VNNI__

NTX_INLINE Shorts widen_bytes(__m256i bytes) { return Shorts(_mm512_cvtepu8_epi16(bytes)); }
NTX_INLINE Shorts widen_bytes(const uint8_t* from) { return widen_bytes(__m256i(load_32(from))); }
// `which` chooses among the kLanes bytes at `from`.
NTX_INLINE Shorts pick_from(const uint8_t* from, Shorts which) {
  return Shorts(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_16(from)), Ints(which)));
}

#else

NTX_INLINE Shorts widen_bytes(const uint8_t* from) { return Shorts(_mm256_cvtepu8_epi16(load_16(from))); }
NTX_INLINE Shorts pick_from(const uint8_t* from, Shorts which) {
  return Shorts(
      _mm256_shuffle_epi8(_mm256_set1_epi64x(bits_as<int64_t>(load_words<2, 1>(from))), Ints(which)));
}

#endif

// Indices from entry `first` on, whose low bytes lie in a run. Their Bits high bits lie Step apart, and those
// of each four entries FourStep apart.
template <class F, int Bits, int Step = Bits, int FourStep = 4 * Step>
NTX_INLINE Shorts split_indices(const uint8_t* block, int first) {
  constexpr auto at = [](int lane) { return lane / 4 * FourStep + lane % 4 * Step; };
  constexpr Shorts kBytes = generate_shorts([at](int lane) { return at(lane) / 8 * 0x101 + 0x100; });
  constexpr Shorts kRaise = generate_shorts([at](int lane) { return 0x100 >> at(lane) % 8; });
  const Shorts high = pick_from(block + F::kHighBits + first * FourStep / 32, kBytes) * kRaise;
  return widen_bytes(block + F::kIndices + first) | (high & uint16_t(((1 << Bits) - 1) << 8));
}

NTX_INLINE EightWords nibbles_of(const uint8_t* word) {
  return (EightWords{} + load_words<1, 1>(word).at[0]) >> EightWords{0, 4, 8, 12, 16, 20, 24, 28} & 15;
}

// Where a format keeps its fields, as vectors:
//
//   indices(block, first)  kShorts of them
//   signs(block)           a bit for each weight, or without kSigns a byte for each entry, to be subtracted
//   scales(block, part)    eight, as they are stored
template <class F>
struct Fields;

template <>
struct Fields<format::IQ3_S> : format::IQ3_S {
  static NTX_INLINE Shorts indices(const uint8_t* block, int first) {
    return split_indices<IQ3_S, 1>(block, first);
  }
  static NTX_INLINE EightWords signs(const uint8_t* block) { return load_32(block + kSignBits); }
  static NTX_INLINE EightWords scales(const uint8_t* block, int) { return nibbles_of(block + kScales); }
};

template <>
struct Fields<format::IQ3_XXS> : format::IQ3_XXS {
  static NTX_INLINE Shorts indices(const uint8_t* block, int first) {
    return widen_bytes(block + kIndices + first);
  }
  static NTX_INLINE EightWords signs(const uint8_t* block) {
    return format::signs_under_scale(load_32(block + kSignWords));
  }
  static NTX_INLINE EightWords scales(const uint8_t* block, int) { return load_32(block + kSignWords) >> 28; }
};

template <>
struct Fields<format::IQ2_S> : format::IQ2_S {
  static NTX_INLINE Shorts indices(const uint8_t* block, int first) {
    return split_indices<IQ2_S, 2>(block, first);
  }
  static NTX_INLINE EightWords signs(const uint8_t* block) { return load_32(block + kSignBits); }
  static NTX_INLINE EightWords scales(const uint8_t* block, int part) {
    return nibbles_of(block + kScales + 4 * part);
  }
};

template <>
struct Fields<format::IQ2_XS> : format::IQ2_XS {
  static NTX_INLINE Shorts indices(const uint8_t* block, int first) {
    return Shorts(load_ints(block + kIndices + 2 * first)) & 0x1ff;
  }
  static NTX_INLINE EightWords signs(const uint8_t* block) {
    const auto sevens = [&](int at) { return _mm256_srli_epi16(__m256i(load_32(block + kIndices + at)), 9); };
    return format::with_eighth_signs(
        EightWords(_mm256_permute4x64_epi64(_mm256_packus_epi16(sevens(0), sevens(32)), 0xd8)));
  }
  static NTX_INLINE EightWords scales(const uint8_t* block, int part) {
    return nibbles_of(block + kScales + 4 * part);
  }
};

template <>
struct Fields<format::IQ2_XXS> : format::IQ2_XXS {
  static NTX_INLINE Shorts indices(const uint8_t* block, int first) {
    const Ints words = load_ints(block + kWords + 2 * first);
    // The four bytes of each even word.
    constexpr Shorts kWhich = generate_shorts([](int lane) { return 0x8000 + lane / 4 % 2 * 8 + lane % 4; });
    return Shorts(shuffle_bytes(words, Ints(kWhich)));
  }
  static NTX_INLINE EightWords signs(const uint8_t* block) {
    return format::signs_under_scale(odd_words(block));
  }
  static NTX_INLINE EightWords scales(const uint8_t* block, int) { return odd_words(block) >> 28; }

  static NTX_INLINE EightWords odd_words(const uint8_t* block) {
    const __m256 odd =
        _mm256_shuffle_ps(__m256(load_32(block + kWords)), __m256(load_32(block + kWords + 32)), 0xdd);
    return EightWords(_mm256_permute4x64_epi64(__m256i(odd), 0xd8));
  }
};

template <>
struct Fields<format::IQ1_S> : format::IQ1_S {
  static NTX_INLINE Shorts indices(const uint8_t* block, int first) {
    return split_indices<IQ1_S, 3, 3, 16>(block, first);
  }
  static NTX_INLINE EightWords signs(const uint8_t* block) {
    return EightWords(_mm256_srai_epi32(high_words(block), 31)) & kLowering * kEveryByte;
  }
  static NTX_INLINE EightWords scales(const uint8_t* block, int) {
    return EightWords(high_words(block)) >> 12 & 7;
  }

  static NTX_INLINE __m256i high_words(const uint8_t* block) {
    return _mm256_cvtepi16_epi32(load_16(block + kHighBits));
  }
};

template <>
struct Fields<format::IQ1_M> : format::IQ1_M {
  static NTX_INLINE Shorts indices(const uint8_t* block, int first) {
    return split_indices<IQ1_M, 3, 4>(block, first);
  }
  static NTX_INLINE EightWords signs(const uint8_t* block) {
    const EightWords two = EightWords(_mm256_cvtepu8_epi16(load_16(block + kHighBits)));
    return (two >> 2 & 0x00020002u) | (two << 2 & 0x02000200u);
  }
  static NTX_INLINE EightWords scales(const uint8_t* block, int part) {
    return (EightWords{} + load_words<1, 1>(block + kScales + 4 * part).at[0]) >>
               EightWords{0, 3, 6, 9, 16, 19, 22, 25} &
           7;
  }
};

// Each entry's quants, as bytes.
template <class F>
alignas(64) constexpr auto kQuantTable = [] {
  using Entry = std::conditional_t<F::Book::kWidth == 4, uint32_t, uint64_t>;
  constexpr uint64_t kQuants = F::level_quants();
  std::array<Entry, F::Book::kEntries> table{};
  for (int entry = 0; entry < F::Book::kEntries; ++entry) {
    for (int weight = 0; weight < F::Book::kWidth; ++weight) {
      table[entry] |= Entry(uint8_t(kQuants >> 8 * F::level_number(entry, weight))) << 8 * weight;
    }
  }
  return table;
}();

// Each entry's level numbers: those of the even weights in the low byte, and the odd in the high.
template <class F>
alignas(64) constexpr auto kCodeTable = [] {
  std::array<uint16_t, F::Book::kEntries> table{};
  for (int entry = 0; entry < F::Book::kEntries; ++entry) {
    for (int weight = 0; weight < F::Book::kWidth; ++weight) {
      table[entry] |= F::level_number(entry, weight) << (weight % 2 * 8 + weight / 2 * 16 / F::Book::kWidth);
    }
  }
  return table;
}();

// The quants of a group, before their signs, by a load for each entry.
template <class F>
NTX_INLINE __m256i load_entries(const uint16_t* indices) {
  const auto entry = [&](int i) {
    const auto quants = kQuantTable<F>[indices[i]];
    return F::Book::kWidth == 4 ? _mm256_set1_epi32(int(quants)) : _mm256_set1_epi64x(int64_t(quants));
  };
  const auto quarter = [&](int i) {
    return F::Book::kWidth == 4 ? _mm256_blend_epi32(entry(2 * i), entry(2 * i + 1), 0xaa) : entry(i);
  };
  return _mm256_blend_epi32(_mm256_blend_epi32(quarter(0), quarter(1), 0xcc),
                            _mm256_blend_epi32(quarter(2), quarter(3), 0xcc), 0xf0);
}

#ifdef __AVX512VNNI__

// A small book is searched by permutes, 64 entries with each, for 32 indices at once.
template <class F>
constexpr bool kByPermutes = F::Book::kEntries <= 512;

template <int Entries>
NTX_INLINE Ints search(const uint16_t* table, Ints indices) {
  if constexpr (Entries == 64) {
    return _mm512_permutex2var_epi16(load_ints(table), indices, load_ints(table + 32));
  } else {
    constexpr int kHalf = Entries / 2;
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(kHalf)),
                                   search<kHalf>(table, indices), search<kHalf>(table + kHalf, indices));
  }
}

// The quants of a pair of groups, before their signs, from the codes that start at lane `first`.
template <class F>
NTX_INLINE Ints expand_codes(Ints codes, int first) {
  constexpr int kCopies = F::Book::kWidth / 2, kBits = 16 / F::Book::kWidth;
  constexpr Shorts kOwners = generate_shorts([](int lane) { return lane / kCopies; });
  constexpr Shorts kShifts = generate_shorts([](int lane) { return lane % kCopies * kBits; });
  constexpr uint64_t kQuants = F::level_quants();
  const Shorts copies = Shorts(_mm512_permutexvar_epi16(Ints(kOwners + uint16_t(first)), codes));
  return shuffle_bytes(_mm512_set1_epi64(kQuants),
                       Ints(copies >> kShifts & uint16_t(((1 << kBits) - 1) * 0x101)));
}

#endif

// A block, with its indices and signs in order.
template <class F>
class CodedBlock {
 public:
  NTX_INLINE void read(const uint8_t* block) {
    NTX_UNROLL for (int first = 0; first < kEntries; first += kShorts) {
      Ints found = Ints(Fields<F>::indices(block, first));
#ifdef __AVX512VNNI__
      if constexpr (kByPermutes<F>) found = search<F::Book::kEntries>(kCodeTable<F>.data(), found);
#endif
      memcpy(entries_ + first, &found, sizeof found);
    }
    const EightWords signs = Fields<F>::signs(block);
    memcpy(signs_, &signs, sizeof signs);
  }

  // As many groups as fill a register.
  NTX_INLINE Ints quants_from(int group) const {
    const int first = group * F::kGroupEntries;
    constexpr Shorts kOwners =
        generate_shorts([](int lane) { return lane / 4 * 0x101; });  // of each eight bytes
#ifdef __AVX512VNNI__
    Ints quants;
    if constexpr (kByPermutes<F>) {
      quants = expand_codes<F>(load_ints(entries_ + first / kShorts * kShorts), first % kShorts);
    } else {
      quants = join(load_entries<F>(entries_ + first), load_entries<F>(entries_ + first + F::kGroupEntries));
    }
    const uint64_t signs = bits_as<uint64_t>(load_words<2, 1>(signs_ + 4 * group));
    if constexpr (F::kSigns)
      return _mm512_mask_sub_epi8(quants, signs, _mm512_set1_epi8(2 * F::kZero), quants);
    return _mm512_sub_epi8(quants, shuffle_bytes(_mm512_set1_epi64(signs), Ints(kOwners)));
#else
    const Ints quants = load_entries<F>(entries_ + first);
    const Ints signs =
        shuffle_bytes(_mm256_set1_epi32(load_words<1, 1>(signs_ + 4 * group).at[0]), Ints(kOwners));
    if constexpr (!F::kSigns) return _mm256_sub_epi8(quants, signs);
    const Ints own_bit = _mm256_set1_epi64x(0x8040201008040201);
    return _mm256_blendv_epi8(quants, _mm256_sub_epi8(_mm256_set1_epi8(2 * F::kZero), quants),
                              _mm256_cmpeq_epi8(signs & own_bit, own_bit));
#endif
  }

 private:
  static constexpr int kEntries = F::kWeights / F::Book::kWidth;
  alignas(sizeof(Ints)) uint16_t entries_[kEntries];  // their indices, or by permutes their codes
  alignas(32) uint8_t signs_[32];
};

// What a kernel keeps of a block besides its bytes.
struct Uncoded {
  NTX_INLINE void read(const uint8_t*) {}
};
template <class F>
using CodedIfAny = std::conditional_t<F::kCoded, CodedBlock<F>, Uncoded>;

}  // namespace
}  // namespace ntx::cpu
