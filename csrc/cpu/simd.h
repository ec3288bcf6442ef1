// Vector types as wide as the instruction set that this file is being compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#include "core/portable.h"

namespace batchops::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <typename T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

// Loads and stores of any type at any alignment.
template <typename V>
BATCHOPS_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <typename V>
BATCHOPS_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

// `value` in every lane. Subtracting zero keeps the sign of -0.0, which adding would lose.
template <typename T>
BATCHOPS_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// Lane i of the result is lane Pick(i) of `a` and `b` laid end to end.
template <auto Pick, typename V>
BATCHOPS_INLINE V pick_lanes(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Pick(Lane)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

}  // namespace batchops::cpu
