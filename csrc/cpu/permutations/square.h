// Transposes squares of 16-byte rows in registers.
#pragma once

#include "cpu/simd.h"

namespace batchops::cpu {

constexpr int kSquareRowBytes = 16;

// `Count` squares side by side.
template <typename T, int Count = 1>
struct Squares {
  static constexpr int kSide = kSquareRowBytes / sizeof(T), kWidth = Count * kSide;
  using Row = Vec<T, kWidth>;
  Row rows[kSide];

  // Transposes each square of the rows that read(i) gives.
  template <typename Read>
  static BATCHOPS_INLINE Squares transposed(const Read& read) {
    constexpr int kHalf = kSide / 2;
    Squares squares;
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) squares.rows[i] = read(i);
#pragma GCC unroll 4
    for (int pass = 1; pass < kSide; pass *= 2) {
      const Squares last = squares;
#pragma GCC unroll 8
      for (int i = 0; i < kHalf; ++i) {
        const Row a = last.rows[i], b = last.rows[i + kHalf];
        squares.rows[2 * i] = pick_lanes<interleave<0>>(a, b);
        squares.rows[2 * i + 1] = pick_lanes<interleave<kHalf>>(a, b);
      }
    }
    return squares;
  }

  template <int First>
  static constexpr int interleave(int lane) {
    return lane / kSide * kSide + First + lane % kSide / 2 + lane % 2 * kWidth;
  }
};

}  // namespace batchops::cpu
