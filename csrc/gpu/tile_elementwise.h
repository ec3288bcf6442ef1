// The commands that move a tile in and out, or work on it feature by feature.
#pragma once

#include "gpu/tile.h"

namespace batchops {
namespace gpu {

template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void clear_rows(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  const uint32_t items = next_word(tile, cursor) << tile.quad_shift;
  const T zeros[kLanes] = {};
  for (uint32_t item = tile.index; item < items; item += kTileThreads) {
    write_quad(quad_at(tile, 1 + (item >> tile.quad_shift), quad_of(tile, item)), zeros);
  }
}

// Neighbouring threads take neighbouring columns, so that a warp covers a stretch of the tensor.
template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void transfer(BATCHOPS_IN(Tile) tile, Cursor cursor, Command command) {
  const Operand tensor = next_operand(tile, cursor);
  const uint32_t columns = next_word(tile, cursor), run = next_word(tile, cursor);
  const uint32_t period = next_word(tile, cursor), rows = cursor;
  cursor += period;
  for (uint32_t item = tile.index; item < columns << tile.quad_shift; item += kTileThreads) {
    const uint32_t column = item % columns, quad = item / columns, runs = column / run;
    const uint32_t start = word_at(tile, rows + runs % period);
    const uint32_t row = start + column % run + runs / period;
    T values[kLanes] = {};
    if (start != kAbsent) read_quad(quad_at(tile, row, quad), values);
    if (command == Command::kStore) {
      GPU_FOR_LANES(i) {
        const uint32_t sample = quad * kLanes + i;
        if (sample < tile.samples)
          write_entry(tensor, tile.first_sample + sample, column, values[i]);
      }
    } else if (start != kAbsent) {
      // An idle lane repeats a sample but gets no gradient, so it adds zeros to every sum.
      GPU_FOR_LANES(i) {
        const uint32_t sample = quad * kLanes + i;
        const T value =
            read_entry<T>(tensor, tile.first_sample + lesser(sample, tile.samples - 1), column);
        if (sample < tile.samples || command == Command::kLoadInput) values[i] += value;
      }
      write_quad(quad_at(tile, row, quad), values);
    }
  }
}

// One number for each thread, since an activation is long and a tile may be small.
template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void activate(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  const uint32_t width = next_word(tile, cursor), source = next_word(tile, cursor);
  uint32_t targets[4];
  GPU_UNROLL
  for (int order = 0; order < 4; ++order) targets[order] = next_word(tile, cursor);
  const Function function = Function(next_word(tile, cursor));
  const T a = next_real(tile, cursor), b = next_real(tile, cursor);
  for (uint32_t item = tile.index; item < width * kLanes << tile.quad_shift; item += kTileThreads) {
    const uint32_t lane = item % kLanes, quad = quad_of(tile, item / kLanes);
    const uint32_t feature = item / kLanes >> tile.quad_shift;
    const T x = quad_at(tile, source + feature, quad)->lane[lane];
    const Jet<T> jet = Activations<ScalarMath<T>>::evaluate(function, x, a, b);
    const T orders[4] = {jet.value, jet.first, jet.second, jet.third};
    GPU_UNROLL
    for (int order = 0; order < 4; ++order) {
      if (targets[order] == kAbsent) continue;
      quad_at(tile, targets[order] + feature, quad)->lane[lane] = orders[order];
    }
  }
}

template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void sum_terms(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  const uint32_t width = next_word(tile, cursor), target = next_word(tile, cursor);
  const uint32_t length = next_word(tile, cursor), terms = cursor;
  cursor += length;
  for (uint32_t item = tile.index; item < width << tile.quad_shift; item += kTileThreads) {
    const uint32_t feature = item >> tile.quad_shift, quad = quad_of(tile, item);
    T sums[kLanes] = {};
    for (uint32_t term = terms; term < cursor;) {
      const uint32_t factors = next_word(tile, term);
      const T scale = next_real(tile, term);
      T product[kLanes] = {scale, scale, scale, scale};
      GPU_UNROLL
      for (uint32_t i = 0; i < 3; ++i) {
        if (i < factors)
          scale_by_quad(quad_at(tile, word_at(tile, term + i) + feature, quad), product);
      }
      term += factors;
      GPU_FOR_LANES(i) sums[i] += product[i];
    }
    write_quad(quad_at(tile, target + feature, quad), sums);
  }
}

template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void gather(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  const uint32_t width = next_word(tile, cursor), target = next_word(tile, cursor);
  const uint32_t count = next_word(tile, cursor), pieces = cursor;
  cursor += 3 * count;
  for (uint32_t item = tile.index; item < width << tile.quad_shift; item += kTileThreads) {
    const uint32_t feature = item >> tile.quad_shift, quad = quad_of(tile, item);
    T sums[kLanes] = {};
    for (uint32_t piece = pieces; piece < cursor; piece += 3) {
      const uint32_t within = feature - word_at(tile, piece + 1);  // wraps if before the piece
      if (within >= word_at(tile, piece + 2)) continue;
      T values[kLanes];
      read_quad(quad_at(tile, word_at(tile, piece) + within, quad), values);
      GPU_FOR_LANES(i) sums[i] += values[i];
    }
    write_quad(quad_at(tile, target + feature, quad), sums);
  }
}

// Zeroes `count` rows of a result, from `first`.
template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION void erase(BATCHOPS_IN(Tile) tile, Cursor cursor, int64_t first, uint32_t count) {
  const Operand result = next_operand(tile, cursor);
  const int64_t length = next_number<kStepWords>(tile, cursor);
  for (int64_t row = first; row < first + count; ++row) {
    for (int64_t i = tile.index; i < length; i += kTileThreads) write_entry(result, row, i, T(0));
  }
}

}  // namespace gpu
}  // namespace batchops
