// Several vectors of 32-bit words that stand in for one `Word` of csrc/core. Each operation is
// issued for all of them in turn, which hides the latency of the multiplies.
#pragma once

#include "core/stream.h"
#include "cpu/simd.h"

namespace batchops::cpu {

using WordVector = Vec<uint32_t>;
constexpr int kWordLanes = kLanes<uint32_t>;

BATCHOPS_INLINE WordVector multiply_high(WordVector a, uint32_t b) {
#if defined(__AVX512F__)
  const __m512i factor = _mm512_set1_epi32(b);
  const __m512i even = _mm512_maskz_mul_epu32(0xFF, __m512i(a), factor);
  const __m512i odd = _mm512_maskz_mul_epu32(0xFF, __m512i(Vec<uint64_t>(a) >> 32), factor);
  return WordVector(_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB));
#elif defined(__AVX2__)
  const __m256i factor = _mm256_set1_epi32(b);
  const __m256i even = _mm256_mul_epu32(__m256i(a), factor);
  const __m256i odd = _mm256_mul_epu32(_mm256_shuffle_epi32(__m256i(a), 0xF5), factor);
  return WordVector(_mm256_blend_epi32(odd, _mm256_shuffle_epi32(even, 0xF5), 0x55));
#elif defined(__SSE2__)
  const __m128i factor = _mm_set1_epi32(b);
  const __m128i first = _mm_mul_epu32(_mm_shuffle_epi32(__m128i(a), 0x50), factor);
  const __m128i second = _mm_mul_epu32(_mm_shuffle_epi32(__m128i(a), 0xFA), factor);
  return WordVector(_mm_shuffle_ps(__m128(first), __m128(second), 0xDD));
#elif defined(__aarch64__)
  const uint64x2_t first = vmull_n_u32(vget_low_u32(uint32x4_t(a)), b);
  const uint64x2_t second = vmull_high_n_u32(uint32x4_t(a), b);
  return WordVector(vuzp2q_u32(vreinterpretq_u32_u64(first), vreinterpretq_u32_u64(second)));
#else
  using Wide = Vec<uint64_t, kWordLanes>;
  return __builtin_convertvector(__builtin_convertvector(a, Wide) * b >> 32, WordVector);
#endif
}

// Bit i is set if a[i] < b[i].
BATCHOPS_INLINE uint32_t lanes_below(WordVector a, WordVector b) {
#if defined(__AVX512F__)
  return _mm512_cmplt_epu32_mask(__m512i(a), __m512i(b));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(a < b));
#elif defined(__SSE2__)
  return _mm_movemask_ps(__m128(a < b));
#else
  const WordVector bits = WordVector(a < b) & WordVector{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

template <int Count>
struct Words {
  static constexpr int kSize = Count * kWordLanes;
  WordVector part[Count];

  // Part i is make(i).
  template <typename Make>
  static BATCHOPS_INLINE Words from_parts(const Make& make) {
    Words result;
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) result.part[i] = make(i);
    return result;
  }

  Words() = default;
  BATCHOPS_INLINE Words(uint32_t value) : Words(from_parts([&](int) { return splat(value); })) {}

  static BATCHOPS_INLINE Words counting_from(uint32_t first) {
    WordVector lanes{};
    for (int i = 0; i < kWordLanes; ++i) lanes[i] = i;
    return from_parts([&](int i) { return lanes + (first + i * kWordLanes); });
  }

  static BATCHOPS_INLINE Words read(const uint32_t* from) {
    return from_parts([&](int i) { return load<WordVector>(from + i * kWordLanes); });
  }

  BATCHOPS_INLINE void write(uint32_t* to) const {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) store(to + i * kWordLanes, part[i]);
  }

#define BATCHOPS_LANEWISE(op)                                         \
  friend BATCHOPS_INLINE Words operator op(Words a, Words b) {        \
    return from_parts([&](int i) { return a.part[i] op b.part[i]; }); \
  }                                                                   \
  friend BATCHOPS_INLINE Words operator op(Words a, uint32_t b) {     \
    return from_parts([&](int i) { return a.part[i] op b; });         \
  }
  BATCHOPS_LANEWISE(+)
  BATCHOPS_LANEWISE(-)
  BATCHOPS_LANEWISE(*)
  BATCHOPS_LANEWISE(^)
  BATCHOPS_LANEWISE(&)
  BATCHOPS_LANEWISE(|)
  BATCHOPS_LANEWISE(>>)
  BATCHOPS_LANEWISE(<<)
#undef BATCHOPS_LANEWISE

  // One bit a lane.
  friend BATCHOPS_INLINE uint64_t operator<(Words a, Words b) {
    static_assert(kSize <= 64);
    uint64_t lanes = 0;
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      lanes |= uint64_t{lanes_below(a.part[i], b.part[i])} << (i * kWordLanes);
    }
    return lanes;
  }

  friend BATCHOPS_INLINE Words lesser(Words a, Words b) {
    return from_parts([&](int i) {
      const WordVector x = a.part[i], y = b.part[i];
      return x < y ? x : y;
    });
  }

  friend BATCHOPS_INLINE WordPair<Words> multiply_wide(Words a, uint32_t b) {
    return {a * b, from_parts([&](int i) { return multiply_high(a.part[i], b); })};
  }
};

template <typename Visit>
BATCHOPS_INLINE void for_each_set_bit(uint64_t bits, const Visit& visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctzll(bits));
}

}  // namespace batchops::cpu
