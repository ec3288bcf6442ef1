// The vector arithmetic behind masks.h, which needs a shift by a different amount in each lane.
#pragma once

#include "cpu/simd.h"

#if defined(__AVX2__)

namespace batchops::cpu::masks {

using Masks = Vec<uint64_t>;
constexpr int kCount = kLanes<uint64_t>;

// Unlike the operator, the instruction gives 0 for a shift of 64 or more.
BATCHOPS_INLINE Masks shifted(Masks bits, Masks by) {
#if defined(__AVX512F__)
  return Masks(_mm512_maskz_sllv_epi64(0xFF, __m512i(bits), __m512i(by)));
#else
  return Masks(_mm256_sllv_epi64(__m256i(bits), __m256i(by)));
#endif
}

// Reads the first `count` lanes of a vector of indices, and no memory past them.
class FirstLanes {
 public:
  explicit FirstLanes(int64_t count) {
#if defined(__AVX512F__)
    mask_ = _bzhi_u32(0xFF, count);
    ones = Masks(_mm512_maskz_set1_epi64(mask_, 1));
#else
    mask_ = _mm256_cmpgt_epi64(_mm256_set1_epi64x(count), _mm256_setr_epi64x(0, 1, 2, 3));
    ones = Masks(mask_) & 1;
    narrow_mask_ = _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(0, 1, 2, 3));
#endif
  }

#if defined(__AVX512F__)
  Masks read(const uint64_t* from) const { return Masks(_mm512_maskz_loadu_epi64(mask_, from)); }
  Masks read(const uint32_t* from) const {
    return Masks(_mm512_maskz_cvtepu32_epi64(mask_, _mm256_maskz_loadu_epi32(mask_, from)));
  }
#else
  Masks read(const uint64_t* from) const {
    return Masks(_mm256_maskload_epi64(reinterpret_cast<const long long*>(from), mask_));
  }
  Masks read(const uint32_t* from) const {
    return Masks(_mm256_cvtepu32_epi64(
        _mm_maskload_epi32(reinterpret_cast<const int*>(from), narrow_mask_)));
  }
#endif

  Masks ones;  // 1 in those lanes

 private:
#if defined(__AVX512F__)
  __mmask8 mask_;
#else
  __m256i mask_;
  __m128i narrow_mask_;
#endif
};

BATCHOPS_INLINE Masks read(const uint64_t* from) { return load<Masks>(from); }

BATCHOPS_INLINE Masks read(const uint32_t* from) {
#if defined(__AVX512F__)
  return Masks(_mm512_maskz_cvtepu32_epi64(0xFF, load<__m256i>(from)));
#else
  return Masks(_mm256_cvtepu32_epi64(load<__m128i>(from)));
#endif
}

// Every lane becomes the OR of all of them.
template <int Distance = kCount / 2>
BATCHOPS_INLINE Masks spread(Masks masks) {
  masks |= pick_lanes<[](int lane) { return lane ^ Distance; }>(masks, masks);
  if constexpr (Distance > 1) return spread<Distance / 2>(masks);
  return masks;
}

// The bits of the last word of a mask that stand for no index below n.
inline uint64_t spare_bits(int64_t n) { return n % 64 ? ~uint64_t{0} << n % 64 : 0; }

inline bool is_full(Masks masks) { return spread(~masks)[0] == 0; }

// Checks packed rows of n indices, of up to 64 for each word. The lanes hold consecutive indices.
template <int Words>
class RowChecker {
 public:
  explicit RowChecker(int64_t n)
      : last_((n - 1) / kCount * kCount), tail_(n - last_), spare_(splat(spare_bits(n))) {}

  template <typename Index>
  BATCHOPS_INLINE void add(const Index* row) {
    const Masks ones = splat<uint64_t>(1);
    const auto bits = [](int word, Masks ones, Masks indices) __attribute__((always_inline)) {
      return shifted(ones, indices ^ (64 * word));
    };
    Masks masks[Words];
    const Masks last = tail_.read(row + last_);
#pragma GCC unroll 8
    for (int word = 0; word < Words; ++word) masks[word] = bits(word, tail_.ones, last);
    masks[Words - 1] |= spare_;
    int64_t i = 0;
    if (last_ & kCount) {
#pragma GCC unroll 8
      for (int word = 0; word < Words; ++word) masks[word] |= bits(word, ones, read(row));
      i = kCount;
    }
    for (; i < last_; i += 2 * kCount) {
      const Masks a = read(row + i), b = read(row + i + kCount);
#pragma GCC unroll 8
      for (int word = 0; word < Words; ++word) {
        Masks both = bits(word, ones, a) | bits(word, ones, b);
        asm("" : "+v"(both));  // or the compiler makes one chain of ORs, twice as long
        masks[word] |= both;
      }
    }
#pragma GCC unroll 8
    for (int word = 0; word < Words; ++word) in_every_row_ &= spread(masks[word]);
  }

  bool all_were_permutations() const { return is_full(in_every_row_); }

 private:
  int64_t last_;
  FirstLanes tail_;
  Masks spare_, in_every_row_ = ~Masks{};
};

}  // namespace batchops::cpu::masks

#endif
