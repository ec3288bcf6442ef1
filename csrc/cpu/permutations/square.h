// Transposes a square of 16-byte rows in registers.
#pragma once

#include "cpu/simd.h"

namespace batchops::cpu {

constexpr int kSquareRowBytes = 16;

template <typename T>
struct Square {
  static constexpr int kSide = kSquareRowBytes / sizeof(T);
  using Row = Vec<T, kSide>;
  Row rows[kSide];

  // Row i is read from address(i).
  template <typename Address>
  static BATCHOPS_INLINE Square transposed(const Address& address) {
    constexpr int kHalf = kSide / 2;
    Square square;
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) square.rows[i] = load<Row>(address(i));
#pragma GCC unroll 4
    for (int pass = 1; pass < kSide; pass *= 2) {
      const Square last = square;
#pragma GCC unroll 8
      for (int i = 0; i < kHalf; ++i) {
        const Row a = last.rows[i], b = last.rows[i + kHalf];
        square.rows[2 * i] = pick_lanes<interleave<0>>(a, b);
        square.rows[2 * i + 1] = pick_lanes<interleave<kHalf>>(a, b);
      }
    }
    return square;
  }

  template <int First>
  static constexpr int interleave(int lane) {
    return First + lane / 2 + lane % 2 * kSide;
  }
};

}  // namespace batchops::cpu
