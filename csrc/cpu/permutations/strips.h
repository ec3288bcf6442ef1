// Permutes columns a strip of rows at a time. The strip is first transposed into scratch, where
// each column is 16 contiguous bytes, so that one index and one load fetch a whole column.
#pragma once

#include "cpu/permutations/cells.h"
#include "cpu/permutations/square.h"
#include "cpu/runtime.h"

namespace batchops::cpu {

template <typename T>
class Strip {
  // Wide vectors have no cheap permute of narrow lanes.
  static constexpr int kCount = sizeof(T) >= 4 ? kVectorBytes / kSquareRowBytes : 1;
  using Block = Squares<T, kCount>;
  using Row = typename Block::Row;
  static constexpr int kSide = Block::kSide, kWidth = Block::kWidth;

 public:
  // Both return how many of the `count` columns they moved: as many whole vectors as fit.

  __attribute__((noinline)) static int64_t stage(char* scratch, const char* rows, int64_t row_step,
                                                 int64_t count) {
    const auto move = [=](int64_t i) __attribute__((always_inline)) {
      const Block block = Block::transposed([&](int row) {
        const Row cells = load<Row>(rows + row * row_step + i * sizeof(T));
        return pick_lanes<deal_to_squares>(cells, cells);
      });
#pragma GCC unroll 16
      for (int j = 0; j < kSide; ++j)
        store(scratch + (i + j * kCount) * kSquareRowBytes, block.rows[j]);
    };
    return sweep(rows, row_step, count, move);
  }

  template <typename Index>
  static int64_t gather(char* rows, int64_t row_step, const char* scratch, const Index* indices,
                        int64_t count, bool bypass_cache) {
    if constexpr (sizeof(Row) == kVectorBytes) {
      if (bypass_cache && (reinterpret_cast<intptr_t>(rows) | row_step) % kCacheLineBytes == 0) {
        return gather_columns<true>(rows, row_step, scratch, indices, count);
      }
    }
    return gather_columns<false>(rows, row_step, scratch, indices, count);
  }

  // Spreads consecutive columns over the squares, so that they come out consecutive.
  static constexpr int deal_to_squares(int lane) { return lane % kSide * kCount + lane / kSide; }

 private:
  template <bool BypassCache, typename Index>
  __attribute__((noinline)) static int64_t gather_columns(char* rows, int64_t row_step,
                                                          const char* scratch, const Index* indices,
                                                          int64_t count) {
    const auto move = [=](int64_t i) __attribute__((always_inline)) {
      const Block block = Block::transposed([&](int j) {
        return join([&](int square) {
          return scratch + int64_t(indices[i + square * kSide + j]) * kSquareRowBytes;
        });
      });
#pragma GCC unroll 16
      for (int row = 0; row < kSide; ++row) {
        char* const to = rows + row * row_step + i * sizeof(T);
        if constexpr (BypassCache) {
          store_bypassing_cache(to, Vec<uint8_t>(block.rows[row]));
        } else {
          store(to, block.rows[row]);
        }
      }
    };
    return sweep</*Fetch=*/!BypassCache>(rows, row_step, count, move);
  }

  // Meanwhile fetches the strip below, which usually comes next, in address order.
  template <bool Fetch = true, typename Move>
  static BATCHOPS_INLINE int64_t sweep(const char* rows, int64_t row_step, int64_t count,
                                       const Move& move) {
    constexpr int kBytesPerMove = kWidth * kSquareRowBytes;
    const char* coming = rows + kSide * row_step;
    int64_t i = 0, offset = 0;
    for (; i + kWidth <= count; i += kWidth) {
#pragma GCC unroll 4
      for (int done = 0; done < Fetch * kBytesPerMove; done += kCacheLineBytes) {
        __builtin_prefetch(coming + offset + done, 0, /*second-level cache*/ 2);
      }
      offset += kBytesPerMove;
      if (offset >= count * int64_t{sizeof(T)}) coming += row_step, offset = 0;
      move(i);
    }
    return i;
  }

  // One row of each square, from address(square).
  template <typename Address>
  static BATCHOPS_INLINE Row join(const Address& address) {
#if defined(__AVX2__)
    const auto part = [&](int square) { return load<__m128i>(address(square)); };
    if constexpr (kCount == 2) return Row(_mm256_set_m128i(part(1), part(0)));
#endif
#if defined(__AVX512F__)
    if constexpr (kCount == 4) {
      __m512i row = _mm512_maskz_broadcast_i32x4(0x000F, part(0));
      row = _mm512_mask_broadcast_i32x4(row, 0x00F0, part(1));
      row = _mm512_mask_broadcast_i32x4(row, 0x0F00, part(2));
      return Row(_mm512_mask_broadcast_i32x4(row, 0xF000, part(3)));
    }
#endif
    if constexpr (kCount == 1) return load<Row>(address(0));
  }
};

}  // namespace batchops::cpu
