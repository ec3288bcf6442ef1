// Partial vectors, and the transposition of a square of vectors in registers.
#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include "cpu/simd.h"

namespace batchops::cpu {

#if defined(__AVX2__) && !defined(__AVX512F__)
BATCHOPS_INLINE __m256i first_words(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// The first `count` lanes, at most all of them; the others are zero.
template <std::floating_point T>
BATCHOPS_INLINE auto load_first(const T* from, int count) {
  if (count == kLanes<T>) return load<Vec<T>>(from);
#if defined(__AVX512F__)
  return Vec<T>(_mm512_maskz_loadu_ps((1u << count * sizeof(T) / 4) - 1, from));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_maskload_ps((const float*)from, first_words(count * sizeof(T) / 4)));
#else
  Vec<T> value{};
  for (int lane = 0; lane < kLanes<T>; ++lane) value[lane] = lane < count ? from[lane] : 0;
  return value;
#endif
}

template <std::floating_point T, typename V>
BATCHOPS_INLINE void store_first(T* to, V value, int count) {
  if (count == kLanes<T>) return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count * sizeof(T) / 4) - 1, __m512(value));
#else
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    if (lane < count) to[lane] = value[lane];
  }
#endif
}

template <typename T>
BATCHOPS_INLINE Vec<T> load_strided(const T* from, int64_t step, int count) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    if (count == kLanes<T>) return Vec<T>{from[Lane * step]...};
    return Vec<T>{(Lane < count ? from[Lane * step] : T(0))...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// The address may be past the end of any array.
BATCHOPS_INLINE void prefetch(const void* from, int64_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + bytes_ahead));
}

// How many of the `total` items from `first` on fall in one vector.
template <typename T>
BATCHOPS_INLINE int lanes_from(int64_t first, int64_t total) {
  return total - first < kLanes<T> ? total - first : kLanes<T>;
}

// Exchanges the odd runs of `Run` lanes in `low` with the even runs in `high`.
template <int Run, int Lanes>
struct Exchange {
  static constexpr int low(int lane) { return lane & Run ? Lanes + lane - Run : lane; }
  static constexpr int high(int lane) { return lane & Run ? Lanes + lane : lane + Run; }
};

template <typename T, int Run = kLanes<T> / 2>
BATCHOPS_INLINE void transpose_square(Vec<T> (&square)[kLanes<T>]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i & Run) continue;
    const Vec<T> low = square[i], high = square[i | Run];
    square[i] = pick_lanes<Exchange<Run, kLanes<T>>::low>(low, high);
    square[i | Run] = pick_lanes<Exchange<Run, kLanes<T>>::high>(low, high);
  }
  if constexpr (Run > 1) transpose_square<T, Run / 2>(square);
}

// Transposes the vectors read(0), ..., read(rows - 1), and hands the first `columns` vectors of
// the result to write(column, vector). Lanes from `rows` on are zero.
template <typename T, typename Read, typename Write>
BATCHOPS_INLINE void transpose(int rows, int columns, const Read& read, const Write& write) {
  Vec<T> square[kLanes<T>];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T>; ++i) square[i] = i < rows ? read(i) : Vec<T>{};
  transpose_square<T>(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < columns) write(i, square[i]);
  }
}

}  // namespace batchops::cpu
