// Loads and stores vectors of floats that memory holds in a half type. Rounding is to nearest even.
#pragma once

#include "cpu/derivatives/halves.h"
#include "cpu/derivatives/transpose.h"

namespace batchops::cpu {
namespace halves {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Bits = Vec<uint16_t, kLanes<float>>;

BATCHOPS_INLINE Words extend(Bits stored) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(stored)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(stored)));
#else
  return __builtin_convertvector(stored, Words);
#endif
}

BATCHOPS_INLINE Floats widened(BFloat16, Bits stored) { return Floats(extend(stored) << 16); }

BATCHOPS_INLINE Bits narrowed(BFloat16, Floats value) {
  const Words bits = Words(value), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(value == value ? rounded : Words{} + 0x7FC0, Bits);
}

#if defined(__AVX512F__)
BATCHOPS_INLINE Floats widened(Float16, Bits stored) {
  return _mm512_maskz_cvtph_ps(-1, __m256i(stored));
}

BATCHOPS_INLINE Bits narrowed(Float16, Floats value) {
  return Bits(_mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__F16C__)
BATCHOPS_INLINE Floats widened(Float16, Bits stored) { return _mm256_cvtph_ps(__m128i(stored)); }

BATCHOPS_INLINE Bits narrowed(Float16, Floats value) {
  return Bits(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#else
constexpr uint32_t kRebias = (127 - 15) << 23;

// A subnormal half gets a leading one, which a subtraction then takes away again.
BATCHOPS_INLINE Floats widened(Float16, Bits stored) {
  const Words bits = extend(stored), size = (bits & 0x7FFF) << 13, exponent = bits & 0x7C00;
  const Words subnormal = Words(Floats(size + kRebias + (1 << 23)) - 0x1p-14f);
  const Words others = size + (exponent == 0x7C00 ? Words{} + 2 * kRebias : Words{} + kRebias);
  return Floats((exponent == 0 ? subnormal : others) | (bits & 0x8000) << 16);
}

// Adding one half rounds a small number to a multiple of 2^-24, which is then in the low bits.
BATCHOPS_INLINE Bits narrowed(Float16, Floats value) {
  const Words bits = Words(value), size = bits & 0x7FFFFFFF;
  const Words subnormal = Words(Floats(size) + 0.5f) - Words(splat(0.5f));
  const Words normal = (size - kRebias + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words special = value == value ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words result = Floats(size) < 0x1p-14f  ? subnormal
                       : Floats(size) < 0x1p16f ? normal
                                                : special;
  return __builtin_convertvector(result | (bits >> 16 & 0x8000), Bits);
}
#endif

}  // namespace halves

template <HalfType Half>
BATCHOPS_INLINE Vec<float> load_first(const Half* from, int count) {
  if (count == kLanes<float>) return halves::widened(Half{}, load<halves::Bits>(from));
#if defined(__AVX512F__)
  const auto bits = halves::Bits(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
  halves::Bits bits{};
  for (int lane = 0; lane < kLanes<float>; ++lane) bits[lane] = lane < count ? from[lane].bits : 0;
#endif
  return halves::widened(Half{}, bits);
}

template <HalfType Half>
BATCHOPS_INLINE void store_first(Half* to, Vec<float> value, int count) {
  const halves::Bits bits = halves::narrowed(Half{}, value);
  if (count == kLanes<float>) return store(to, bits);
#if defined(__AVX512F__)
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(bits));
#else
  for (int lane = 0; lane < kLanes<float>; ++lane) {
    if (lane < count) to[lane].bits = bits[lane];
  }
#endif
}

// One number, of either a half type or the type computed in.
template <typename Stored>
BATCHOPS_INLINE auto load_one(const Stored* from) {
  if constexpr (HalfType<Stored>) {
    return load_first(from, 1)[0];
  } else {
    return *from;
  }
}

template <typename Stored, typename T>
BATCHOPS_INLINE void store_one(Stored* to, T value) {
  if constexpr (HalfType<Stored>) {
    store_first(to, splat(value), 1);
  } else {
    *to = value;
  }
}

}  // namespace batchops::cpu
