#include "ops/gpu/tasks.h"

#include "core/bijection.h"
#include "core/fisher_yates.h"
#include "ops/gpu/launch.h"
#include "plan/rounding.h"

namespace batchops::gpu {

RowSource plan_row_source(const Stream& stream, int64_t n, int64_t k, bool has_lengths) {
  RowSource source{};
  source.n = n;
  source.k = k;
  source.inverse = stream.inverse;
  source.row_offset = stream.row_offset;
  source.rows_per_key = divisor_of(stream.rows_per_key);
  if (n > kLongestShortRow) {
    source.blocks_per_row = ceil_div(kFeistelRounds, 4);
    source.row_words = kFeistelRounds;
  }
  if (n <= kLongestShortRow || has_lengths) {
    const int64_t length = std::min<int64_t>(n, kLongestShortRow);
    const int64_t steps = stream.inverse ? length : std::min(k, length);
    source.is_swapped = steps > kMostTracedSteps;
    const int64_t entries = steps + (source.is_swapped && !stream.inverse ? length : 0);
    source.blocks_per_row =
        std::max(source.blocks_per_row, ceil_div(steps, 4 * steps_per_word(length)));
    source.row_words = std::max(source.row_words, ceil_div(entries, 2));
  }
  source.row_words |= 1;  // so that neighbouring rows start in different banks
  return source;
}

Tasks plan_tasks(int64_t rows, int64_t row_items, int64_t pass_items, const RowSource* source) {
  int64_t tile_rows = rows;
  if (source) {
    // Swapping takes as long for one row as for a tile of them, so those tiles are filled sooner.
    const int64_t for_swapping = source->is_swapped ? 4 * rows / kMostBlocks : 1;
    tile_rows = std::clamp<int64_t>(std::max(pass_items / row_items, for_swapping), 1,
                                    std::min(rows, kRowTileWords / source->row_words));
  }
  const int64_t tiles = ceil_div(rows, tile_rows),
                passes = ceil_div(tile_rows * row_items, pass_items);
  const int64_t parts =
      std::min(passes, source ? std::max<int64_t>(kMostBlocks / tiles, 1) : passes);
  return {rows, row_items, tile_rows, pass_items, parts, tiles * parts};
}

}  // namespace batchops::gpu
