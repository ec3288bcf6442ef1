// Fisher-Yates rows. A batch puts one row in each vector lane; a lone row puts its random blocks
// in the lanes instead.
#include <array>

#include "core/fisher_yates.h"
#include "cpu/permutations/draw.h"
#include "cpu/permutations/square.h"

namespace batchops::cpu {
namespace {

// One entry of each row of a batch.
using Column = Vec<uint16_t>;
using BatchWords = Words<2>;
constexpr int kBatchRows = kLanes<uint16_t>;
static_assert(BatchWords::kSize == kBatchRows);

// Swapping in lanes takes quadratic work, and beats scalar swaps up to these many steps.
constexpr uint32_t kMostStepsInLanes = 3 * kBatchRows;
constexpr uint32_t kMostInverseStepsInLanes = 2 * kBatchRows;

constexpr auto kIdentity = [] {
  std::array<uint16_t, kLongestShortRow> identity{};
  for (uint32_t i = 0; i < identity.size(); ++i) identity[i] = i;
  return identity;
}();

// Calls visit(position, first step, end step, outcomes) for each word that `steps` steps need.
template <typename Visit>
BATCHOPS_INLINE void for_each_word(uint32_t n, uint32_t steps, const Visit& visit) {
  const uint32_t per_word = steps_per_word(n);
  for (uint32_t position = 0, first = 0; first < steps; ++position, first += per_word) {
    const uint32_t end = first + per_word;
    visit(position, first, std::min(end, steps), outcome_count(n, first, std::min(end, n)));
  }
}

void draw_partners_of_row(RowStream<uint32_t> stream, uint32_t n, uint32_t steps,
                          uint16_t* partners) {
  using Blocks = Words<1>;
  const RowStream<Blocks> in_every_lane{
      {stream.key.low, stream.key.high}, {stream.row.low, stream.row.high}, n};
  uint32_t words[4][Blocks::kSize];
  for_each_word(n, steps, [&](uint32_t position, uint32_t first, uint32_t end, uint32_t outcomes) {
    if (position % (4 * Blocks::kSize) == 0) {
      const auto blocks = stream_block(in_every_lane, Blocks::counting_from(position / 4));
      for (int i = 0; i < 4; ++i) blocks.word[i].write(words[i]);
    }
    const uint32_t word = words[position % 4][position / 4 % Blocks::kSize];
    draw_partners(unbiased_word(stream, position, word, outcomes), n, first, end, partners);
  });
}

BATCHOPS_INLINE Column narrow(BatchWords words) {
  return pick_lanes<[](int lane) { return 2 * lane; }>(Column(words.part[0]),
                                                       Column(words.part[1]));
}

void draw_partners_of_batch(const Stream& stream, int64_t first_row, int rows, uint32_t n,
                            uint32_t steps, Column* partners) {
  const RowStream<BatchWords> streams = lane_streams<BatchWords>(stream, first_row, rows, n);
  const uint64_t used_lanes = (uint64_t{1} << rows) - 1;
  uint32_t words[4][kBatchRows];
  for_each_word(n, steps, [&](uint32_t position, uint32_t first, uint32_t end, uint32_t outcomes) {
    if (position % 4 == 0) {
      const auto block = stream_block(streams, BatchWords(position / 4));
      for (int i = 0; i < 4; ++i) block.word[i].write(words[i]);
    }
    uint32_t* lanes = words[position % 4];
    for_each_set_bit(may_be_biased(BatchWords::read(lanes), outcomes) & used_lanes, [&](int lane) {
      lanes[lane] =
          unbiased_word(stream.of_row(first_row + lane, n), position, lanes[lane], outcomes);
    });
    BatchWords word = BatchWords::read(lanes);
    for (uint32_t step = first; step < end; ++step) {
      const SwapDraw<BatchWords> draw = draw_swap(word, n, step);
      partners[step] = narrow(draw.partner);
      word = draw.rest;
    }
  });
}

// Turns partners into the permutation by following each back through the earlier swaps. The work
// does not depend on the length of the row, only on the entries wanted.
void swap_in_lanes(Column* columns, uint32_t steps) {
  for (int step = steps - 2; step >= 0; --step) {
    const Column partner = columns[step], origin = splat<uint16_t>(step);
#pragma GCC unroll 2
    for (uint32_t later = step + 1; later < steps; ++later) {
      const Column entry = columns[later];
      columns[later] = entry == partner ? origin : entry;
    }
  }
}

// Turns partners into the inverse permutation by making the swaps in reverse.
void unswap_in_lanes(Column* columns, uint32_t n) {
  for (int step = n - 1; step >= 0; --step) {
    const Column partner = columns[step], origin = splat<uint16_t>(step);
    Column taken = origin, position = origin;
    for (uint32_t later = step + 1; later < n; ++later) {
      position += 1;
      const Column entry = columns[later];
      taken = position == partner ? entry : taken;
      columns[later] = position == partner ? origin : entry;
    }
    columns[step] = taken;
  }
}

void swap_or_unswap(uint16_t* row, uint32_t n, uint32_t steps, bool inverse) {
  if (inverse) return unswap_row(row, n);
  alignas(kVectorBytes) uint16_t unplaced[kLongestShortRow];
  std::memcpy(unplaced, kIdentity.data(), n * sizeof(uint16_t));
  swap_row(row, unplaced, steps);
}

// Eight entries of eight rows.
BATCHOPS_INLINE Squares<uint16_t> rows_of(const Column* columns, int row, int column) {
  return Squares<uint16_t>::transposed([&](int i) {
    return load<Vec<uint16_t, 8>>(reinterpret_cast<const uint16_t*>(columns + column + i) + row);
  });
}

BATCHOPS_INLINE void store_widened(uint32_t* to, Vec<uint16_t, 8> entries) {
#if defined(__AVX2__)
  store(to, _mm256_cvtepu16_epi32(__m128i(entries)));  // GCC splits the portable form in two
#else
  const auto wide = __builtin_convertvector(entries, Vec<uint32_t, 8>);
  std::memcpy(to, &wide, sizeof(wide));
#endif
}

// Writes the first `count` columns as rows laid end to end, in blocks of 8 by 8.
void transpose(const Column* columns, int rows, int count, uint32_t* out) {
  // A partial block spills into the rows after it, so it goes first and they overwrite the spill.
  for (int column = (count - 1) / 8 * 8; column >= 0; column -= 8) {
    for (int row = 0; row < rows; row += 8) {
      const Squares<uint16_t> square = rows_of(columns, row, column);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        if (row + i < rows) store_widened(out + (row + i) * count + column, square.rows[i]);
      }
    }
  }
}

// Takes eight rows of partners at a time, which stay in the first-level cache while swapped.
void swap_row_by_row(const Column* columns, int rows, uint32_t n, int count, bool inverse,
                     uint32_t* out) {
  alignas(kVectorBytes) uint16_t eight[8][kLongestShortRow + kBatchRows];
  for (int row = 0; row < rows; row += 8) {
    for (int column = 0; column < count; column += 8) {
      const Squares<uint16_t> square = rows_of(columns, row, column);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) store(eight[i] + column, square.rows[i]);
    }
    const int taken = std::min(rows - row, 8);
    for (int i = 0; i < taken; ++i) swap_or_unswap(eight[i], n, count, inverse);
    for (int i = 0; i < taken; ++i) std::copy_n(eight[i], count, out + (row + i) * count);
  }
}

void draw_row(const Stream& stream, int64_t row, uint32_t n, RowSlice slice, uint32_t* out) {
  uint16_t entries[kLongestShortRow];
  const uint32_t steps = stream.inverse ? n : slice.first + slice.count;
  draw_partners_of_row(stream.of_row(row, n), n, steps, entries);
  swap_or_unswap(entries, n, steps, stream.inverse);
  std::copy_n(entries + slice.first, slice.count, out);
}

void draw_batch(const Stream& stream, int64_t first_row, int rows, uint32_t n, uint32_t count,
                uint32_t* out) {
  Column columns[kLongestShortRow + 8];
  draw_partners_of_batch(stream, first_row, rows, n, count, columns);
  for (int i = 0; i < 7; ++i) columns[count + i] = Column{};
  if (count > (stream.inverse ? kMostInverseStepsInLanes : kMostStepsInLanes)) {
    return swap_row_by_row(columns, rows, n, count, stream.inverse, out);
  }
  stream.inverse ? unswap_in_lanes(columns, n) : swap_in_lanes(columns, count);
  transpose(columns, rows, count, out);
}

}  // namespace

void draw_short_rows(const Stream& stream, uint32_t n, RowSlice slice, uint32_t* out) {
  constexpr int kFewestBatchRows = std::max(kBatchRows / 4, 3);
  const bool steps_match_slice = slice.first == 0 && (!stream.inverse || slice.count == n);
  for (int64_t done = 0; done < slice.rows;) {
    int rows = std::min<int64_t>(slice.rows - done, kBatchRows);
    if (steps_match_slice && rows >= kFewestBatchRows) {
      draw_batch(stream, slice.first_row + done, rows, n, slice.count, out + done * slice.count);
    } else {
      draw_row(stream, slice.first_row + done, n, slice, out + done * slice.count);
      rows = 1;
    }
    done += rows;
  }
}

}  // namespace batchops::cpu
