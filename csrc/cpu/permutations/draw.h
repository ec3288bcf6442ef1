// Draws any part of any rows of the seeded stream into a small buffer.
#pragma once

#include "cpu/runtime.h"
#include "cpu/words.h"
#include "plan/randperm.h"

namespace batchops::cpu {

// Entries [first, first + count) of `rows` rows from `first_row`, laid end to end in a buffer.
struct RowSlice {
  int64_t first_row, rows, first, count;
};

// Whole vectors are stored, so a buffer needs this many entries of room past its slice.
constexpr int64_t kIndexSlack = 128;

// As many indices as stay in the first-level cache beside the data that they move.
constexpr int64_t kIndicesPerTile = 4096;

// Indices are uint32_t for rows up to this length, and uint64_t beyond.
constexpr int64_t kLongestNarrowRow = int64_t{1} << 31;

// How many rows of `count` entries to draw at once, so that rows can fill the vector lanes.
inline int64_t rows_per_tile(int64_t count) {
  const int64_t rows = std::max<int64_t>(kIndicesPerTile / count, 1);
  return count <= kLongestShortRow ? round_up(rows, kLanes<uint16_t>) : rows;
}

void draw_short_rows(const Stream& stream, uint32_t n, RowSlice slice, uint32_t* out);
void draw_long_rows(const Stream& stream, int64_t n, RowSlice slice, uint32_t* out);
void draw_huge_rows(const Stream& stream, int64_t n, RowSlice slice, uint64_t* out);

inline void draw_rows(const Stream& stream, int64_t n, RowSlice slice, uint32_t* out) {
  n <= kLongestShortRow ? draw_short_rows(stream, n, slice, out)
                        : draw_long_rows(stream, n, slice, out);
}

inline void draw_rows(const Stream& stream, int64_t n, RowSlice slice, uint64_t* out) {
  draw_huge_rows(stream, n, slice, out);
}

// The streams of `rows` consecutive rows, one in each lane. Lanes past them hold filler.
template <typename Lanes>
BATCHOPS_INLINE RowStream<Lanes> lane_streams(const Stream& stream, int64_t first_row, int64_t rows,
                                              int64_t n) {
  const RowStream<uint32_t> first = stream.of_row(first_row, n);
  const bool one_key = stream.key_of_row(first_row) == stream.key_of_row(first_row + rows - 1);
  if (one_key && !stream.chosen_rows && first.row.low <= UINT32_MAX - Lanes::kSize) {
    return {{first.key.low, first.key.high},
            {Lanes::counting_from(first.row.low), first.row.high},
            first.length};
  }
  uint32_t words[4][Lanes::kSize] = {};
  for (int lane = 0; lane < rows; ++lane) {
    const RowStream<uint32_t> row = stream.of_row(first_row + lane, n);
    words[0][lane] = row.key.low;
    words[1][lane] = row.key.high;
    words[2][lane] = row.row.low;
    words[3][lane] = row.row.high;
  }
  return {{Lanes::read(words[0]), Lanes::read(words[1])},
          {Lanes::read(words[2]), Lanes::read(words[3])},
          first.length};
}

}  // namespace batchops::cpu
