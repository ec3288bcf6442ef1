#include "cpu/derivatives/halves.h"

#include "cpu/simd.h"

namespace batchops::cpu {
namespace {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Halves = Vec<uint16_t, kLanes<float>>;

BATCHOPS_INLINE Words extend(Halves halves) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(-1, __m256i(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

BATCHOPS_INLINE Floats from_bfloat16(Halves halves) { return Floats(extend(halves) << 16); }

BATCHOPS_INLINE Halves to_bfloat16(Floats value) {
  const Words bits = Words(value), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(value == value ? rounded : Words{} + 0x7FC0, Halves);
}

#if defined(__AVX512F__)
BATCHOPS_INLINE Floats from_float16(Halves halves) {
  return _mm512_maskz_cvtph_ps(-1, __m256i(halves));
}

BATCHOPS_INLINE Halves to_float16(Floats value) {
  return Halves(_mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT));
}
#else
constexpr uint32_t kRebias = (127 - 15) << 23;

// A subnormal half gets a leading one, which a subtraction then takes away again.
BATCHOPS_INLINE Floats from_float16(Halves halves) {
  const Words bits = extend(halves), size = (bits & 0x7FFF) << 13, exponent = bits & 0x7C00;
  const Words subnormal = Words(Floats(size + kRebias + (1 << 23)) - 0x1p-14f);
  const Words others = size + (exponent == 0x7C00 ? Words{} + 2 * kRebias : Words{} + kRebias);
  return Floats((exponent == 0 ? subnormal : others) | (bits & 0x8000) << 16);
}

// Adding one half rounds a small number to a multiple of 2^-24, which is then in the low bits.
BATCHOPS_INLINE Halves to_float16(Floats value) {
  const Words bits = Words(value), size = bits & 0x7FFFFFFF;
  const Words subnormal = Words(Floats(size) + 0.5f) - Words(splat(0.5f));
  const Words normal = (size - kRebias + 0xFFF + (size >> 13 & 1)) >> 13;
  const Words special = value == value ? Words{} + 0x7C00 : Words{} + 0x7E00;
  const Words result = Floats(size) < 0x1p-14f  ? subnormal
                       : Floats(size) < 0x1p16f ? normal
                                                : special;
  return __builtin_convertvector(result | (bits >> 16 & 0x8000), Halves);
}
#endif

template <auto Convert, typename From, typename FromElement, typename ToElement>
void convert(const FromElement* from, ToElement* to, int64_t count) {
  int64_t at = 0;
  for (; at + kLanes<float> <= count; at += kLanes<float>) {
    store(to + at, Convert(load<From>(from + at)));
  }
  if (at == count) return;
  From last{};
  std::memcpy(&last, from + at, (count - at) * sizeof(FromElement));
  const auto converted = Convert(last);
  std::memcpy(to + at, &converted, (count - at) * sizeof(ToElement));
}

}  // namespace

void widen(HalfType type, const void* from, float* to, int64_t count) {
  const auto* halves = static_cast<const uint16_t*>(from);
  if (type == HalfType::kFloat16) return convert<from_float16, Halves>(halves, to, count);
  convert<from_bfloat16, Halves>(halves, to, count);
}

void narrow(HalfType type, const float* from, void* to, int64_t count) {
  auto* halves = static_cast<uint16_t*>(to);
  if (type == HalfType::kFloat16) return convert<to_float16, Floats>(from, halves, count);
  convert<to_bfloat16, Floats>(from, halves, count);
}

}  // namespace batchops::cpu
