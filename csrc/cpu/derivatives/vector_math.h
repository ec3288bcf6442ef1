// The primitives that core/activations_math.h asks of a back end, on whole vectors.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/activations_math.h"
#include "cpu/simd.h"

namespace batchops::cpu {

template <typename T>
struct VectorMath {
  using Real = T;
  using Value = Vec<T>;

  static BATCHOPS_INLINE Value abs(Value x) { return Value(Bits(x) & ~kSign); }

  static BATCHOPS_INLINE Value copy_sign(Value size, Value sign) {
    return Value((Bits(size) & ~kSign) | (Bits(sign) & kSign));
  }

  static BATCHOPS_INLINE Value sqrt(Value x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
  }

  static BATCHOPS_INLINE Value round(Value x) { return (x + kRounder) - kRounder; }

  static BATCHOPS_INLINE Value power_of_two(Value n) {
    constexpr T kExponentBias = std::numeric_limits<T>::max_exponent - 1;
    return Value(Bits(n + (kRounder + kExponentBias)) << kFractionBits);
  }

  static BATCHOPS_INLINE SinCos<Value> sin_cos(Value x) {
    if (__builtin_expect(any(Bits(abs(x) > T(kSingle ? 1.2e4 : 1e7))), 0)) return by_lane(x);
    const Value shifted = x * T(0.6366197723675814) + kRounder;
    const Value n = shifted - kRounder;
    // pi / 2 in three parts. Below the limit above, n times either of the first two is exact.
    Value r, odd, even;
    if constexpr (kSingle) {
      r = x - n * 1.5703125f - n * 0.0004837512969970703f - n * 7.549790126404332e-08f;
      odd = polynomial(r * r, -0.16666664f, 0.008332742f, -0.00019586606f);
      even = polynomial(r * r, -0.5f, 0.041666664f, -0.0013888297f, 2.4546654e-05f);
    } else {
      r = x - n * 1.5707963276654482 + n * 8.705515692000731e-10 + n * 3.50343439808993e-19;
      odd = polynomial(r * r, -0.16666666666666666, 0.008333333333330887, -0.0001984126983666588,
                       2.755731605459391e-06, -2.5051121875169608e-08, 1.5917412836707387e-10);
      even = polynomial(r * r, -0.5, 0.041666666666666664, -0.0013888888888887359,
                        2.48015872987077e-05, -2.755731724172776e-07, 2.0876140031390975e-09,
                        -1.138218421447753e-11);
    }
    const Value sine = r + r * (r * r) * odd, cosine = T(1) + r * r * even;
    const Bits quarter_turns = Bits(shifted);
    const auto swapped = (quarter_turns & 1) != 0;
    constexpr int kTwoToSign = 8 * sizeof(T) - 2;
    return {Value(Bits(swapped ? cosine : sine) ^ ((quarter_turns & 2) << kTwoToSign)),
            Value(Bits(swapped ? sine : cosine) ^ (((quarter_turns + 1) & 2) << kTwoToSign))};
  }

 private:
  static constexpr bool kSingle = std::is_same_v<T, float>;
  using Word = std::conditional_t<kSingle, uint32_t, uint64_t>;
  using Bits = Vec<Word>;
  static constexpr Word kSign = Word{1} << (8 * sizeof(T) - 1);
  static constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
  // Adding this rounds a number to an integer, which then sits in the low bits of the sum.
  static constexpr T kRounder = T(1.5) * (Word{1} << kFractionBits);

  static BATCHOPS_INLINE bool any(Bits mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif defined(__AVX2__)
    return _mm256_movemask_epi8(__m256i(mask));
#else
    return Vec<uint64_t>(mask)[0] | Vec<uint64_t>(mask)[1];
#endif
  }

  __attribute__((noinline)) static SinCos<Value> by_lane(Value x) {
    SinCos<Value> result{};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      result.sine[lane] = std::sin(x[lane]);
      result.cosine[lane] = std::cos(x[lane]);
    }
    return result;
  }
};

}  // namespace batchops::cpu
