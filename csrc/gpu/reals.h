// Floating-point numbers on a GPU: how tensors store them, and what the activations need.
#pragma once

#include "core/activations.h"
#include "gpu/derivative_params.h"
#include "gpu/dialect.h"

#if !defined(__METAL_VERSION__)
#include <cuda_fp16.h>
#include <string.h>
#endif

namespace batchops {
namespace gpu {

// As core/activations_math.h describes.
template <typename T>
struct ScalarMath;

#if defined(__METAL_VERSION__)

template <typename To, typename From>
BATCHOPS_INLINE To same_bits(From value) {
  return as_type<To>(value);
}

GPU_FUNCTION float from_float16(uint16_t bits) { return float(as_type<half>(bits)); }
GPU_FUNCTION uint16_t to_float16(float value) { return as_type<uint16_t>(half(value)); }

#define GPU_MATH(name) metal::precise::name

#else

template <typename To, typename From>
BATCHOPS_INLINE To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

GPU_FUNCTION float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
GPU_FUNCTION uint16_t to_float16(float value) { return __half_as_ushort(__float2half_rn(value)); }

#define GPU_MATH(name) ::name##f

template <>
struct ScalarMath<double> {
  using Real = double;
  using Value = double;
  static BATCHOPS_INLINE double abs(double x) { return ::fabs(x); }
  static BATCHOPS_INLINE double copy_sign(double x, double sign) { return ::copysign(x, sign); }
  static BATCHOPS_INLINE double sqrt(double x) { return ::sqrt(x); }
  static BATCHOPS_INLINE double round(double x) { return ::rint(x); }
  static BATCHOPS_INLINE double power_of_two(double n) {
    return same_bits<double>(same_bits<uint64_t>(n + (0x1.8p52 + 1023)) << 52);
  }
  static BATCHOPS_INLINE SinCos<double> sin_cos(double x) { return {::sin(x), ::cos(x)}; }
};

#endif

template <>
struct ScalarMath<float> {
  using Real = float;
  using Value = float;
  static BATCHOPS_INLINE float abs(float x) { return GPU_MATH(fabs)(x); }
  static BATCHOPS_INLINE float copy_sign(float x, float sign) {
    return GPU_MATH(copysign)(x, sign);
  }
  static BATCHOPS_INLINE float sqrt(float x) { return GPU_MATH(sqrt)(x); }
  static BATCHOPS_INLINE float round(float x) { return GPU_MATH(rint)(x); }
  // Adding 1.5 * 2^23 leaves the biased exponent in the low bits.
  static BATCHOPS_INLINE float power_of_two(float n) {
    return same_bits<float>(same_bits<uint32_t>(n + (12582912.0f + 127.0f)) << 23);
  }
  static BATCHOPS_INLINE SinCos<float> sin_cos(float x) {
    return {GPU_MATH(sin)(x), GPU_MATH(cos)(x)};
  }
};

GPU_FUNCTION uint16_t to_bfloat16(float value) {
  const uint32_t bits = same_bits<uint32_t>(value), to_even = 0x7FFFu + (bits >> 16 & 1u);
  return uint16_t(value != value ? 0x7FC0u : (bits + to_even) >> 16);
}

template <typename T>
GPU_FUNCTION T read_real(const GPU_GLOBAL char* data, int64_t index, Storage storage) {
  if (sizeof(T) == 8 || storage == Storage::kComputed) {
    return reinterpret_cast<const GPU_GLOBAL T*>(data)[index];
  }
  const uint16_t bits = reinterpret_cast<const GPU_GLOBAL uint16_t*>(data)[index];
  return storage == Storage::kFloat16 ? from_float16(bits) : same_bits<float>(uint32_t(bits) << 16);
}

template <typename T>
GPU_FUNCTION void write_real(GPU_GLOBAL char* data, int64_t index, Storage storage, T value) {
  if (sizeof(T) == 8 || storage == Storage::kComputed) {
    reinterpret_cast<GPU_GLOBAL T*>(data)[index] = value;
  } else {
    reinterpret_cast<GPU_GLOBAL uint16_t*>(data)[index] =
        storage == Storage::kFloat16 ? to_float16(float(value)) : to_bfloat16(float(value));
  }
}

}  // namespace gpu
}  // namespace batchops
