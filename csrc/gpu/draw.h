// Draws a tile of rows of the seeded stream into shared memory, where any thread can then look up
// any entry.
#pragma once

#include "core/bijection.h"
#include "core/fisher_yates.h"
#include "gpu/tasks.h"

namespace batchops {
namespace gpu {

struct DrawnRows {
  GPU_PARAMS RowSource* source;
  const GPU_GLOBAL int64_t* keys;
  const GPU_GLOBAL int64_t* lengths;
  bool has_lengths;
  GPU_SHARED uint32_t* tile;
  int64_t first_row;
};

GPU_FUNCTION int64_t length_of(BATCHOPS_IN(DrawnRows) rows, int64_t row) {
  if (!rows.has_lengths) return rows.source->n;
  const int64_t length = rows.lengths[row];
  if (uint64_t(length) <= uint64_t(rows.source->n)) return length;
  GPU_FAIL("lengths must be between 0 and n");
  return 0;
}

GPU_FUNCTION uint32_t steps_of(BATCHOPS_IN(DrawnRows) rows, int64_t length) {
  return uint32_t(rows.source->inverse ? length : smaller(rows.source->k, length));
}

GPU_FUNCTION GPU_SHARED uint32_t* words_of(BATCHOPS_IN(DrawnRows) rows, int64_t row) {
  return rows.tile + uint32_t(row - rows.first_row) * uint32_t(rows.source->row_words);
}

GPU_FUNCTION GPU_SHARED uint16_t* swaps_of(BATCHOPS_IN(DrawnRows) rows, int64_t row) {
  return reinterpret_cast<GPU_SHARED uint16_t*>(words_of(rows, row));
}

GPU_FUNCTION RowStream<uint32_t> stream_of(BATCHOPS_IN(DrawnRows) rows, int64_t row,
                                           int64_t length) {
  const Division split = divide(row, rows.source->rows_per_key);
  uint64_t key = uint64_t(rows.keys[split.quotient]);
  if (rows.source->is_named) key = named_key(key, uint64_t(rows.source->name_hash));
  return row_stream(key, uint64_t(rows.source->row_offset + split.remainder), uint64_t(length));
}

// Turns one Philox block of a row into round keys, or into the partners of its steps.
GPU_FUNCTION void draw_block(BATCHOPS_IN(DrawnRows) rows, int64_t row, uint32_t block) {
  const int64_t length = length_of(rows, row);
  if (length == 0) return;
  const bool is_long = length > kLongestShortRow;
  const uint32_t n = uint32_t(length), per_word = is_long ? 1 : steps_per_word(n);
  const uint32_t steps = is_long ? uint32_t(kFeistelRounds) : steps_of(rows, length);
  if (4 * block * per_word >= steps) return;
  const RowStream<uint32_t> stream = stream_of(rows, row, length);
  const PhiloxBlock<uint32_t> words = stream_block(stream, block);
  for (uint32_t position = 4 * block; position < 4 * block + 4; ++position) {
    const uint32_t first = position * per_word, end = first + per_word;
    if (first >= steps) return;
    uint32_t word = word_at(words, position % 4);
    if (is_long) {
      words_of(rows, row)[position] = word;
    } else {
      word = unbiased_word(stream, position, word, outcome_count(n, first, lesser(end, n)));
      draw_partners(word, n, first, lesser(end, steps), swaps_of(rows, row));
    }
  }
}

// Every thread of the block calls this, and may then call entry_of for these rows.
GPU_FUNCTION void block_draw(BATCHOPS_IN(DrawnRows) rows, uint32_t count, uint32_t thread_index) {
  block_barrier();  // the tile before is still being read
  const uint32_t blocks_per_row = uint32_t(rows.source->blocks_per_row);
  for (uint32_t i = thread_index; i < count * blocks_per_row; i += kBlockThreads) {
    draw_block(rows, rows.first_row + i / blocks_per_row, i % blocks_per_row);
  }
  if (rows.source->is_swapped) {
    // Forward swaps need a table of the entries not yet placed. It follows the partners.
    const uint32_t table_size = uint32_t(smaller(rows.source->n, kLongestShortRow));
    const uint32_t table_start = steps_of(rows, table_size);
    for (uint32_t i = thread_index; !rows.source->inverse && i < count * table_size;
         i += kBlockThreads) {
      swaps_of(rows, rows.first_row + i / table_size)[table_start + i % table_size] =
          uint16_t(i % table_size);
    }
    block_barrier();
    for (uint32_t i = thread_index; i < count; i += kBlockThreads) {
      const int64_t length = length_of(rows, rows.first_row + i);
      GPU_SHARED uint16_t* swaps = swaps_of(rows, rows.first_row + i);
      if (length > kLongestShortRow) continue;
      if (rows.source->inverse) {
        unswap_row(swaps, uint32_t(length));
      } else {
        swap_row(swaps, swaps + table_start, steps_of(rows, length));
      }
    }
  }
  block_barrier();
}

GPU_FUNCTION int64_t entry_of(BATCHOPS_IN(DrawnRows) rows, int64_t row, int64_t position) {
  const int64_t length = length_of(rows, row);
  if (position >= length) return position;
  if (length > kLongestShortRow) {
    RoundKeys<uint32_t> keys;
    GPU_UNROLL
    for (int i = 0; i < kFeistelRounds; ++i) keys.key[i] = words_of(rows, row)[i];
    const uint64_t index = uint64_t(position), n = uint64_t(length);
    const DigitRanges ranges = digit_ranges(n);
    return int64_t(rows.source->inverse ? bijection<true>(index, n, ranges, keys)
                                        : bijection<false>(index, n, ranges, keys));
  }
  const GPU_SHARED uint16_t* swaps = swaps_of(rows, row);
  uint32_t entry = uint32_t(position);
  if (rows.source->is_swapped) return swaps[entry];
  if (rows.source->inverse) {
    for (uint32_t step = 0; step < uint32_t(length); ++step) {
      entry = entry == step ? swaps[step] : entry == swaps[step] ? step : entry;
    }
  } else {
    entry = swaps[entry];
    for (uint32_t step = uint32_t(position); step-- > 0;)
      entry = entry == swaps[step] ? step : entry;
  }
  return entry;
}

}  // namespace gpu
}  // namespace batchops
