#include "cpu/permutations/tile.h"

#include "cpu/permutations/cells.h"
#include "cpu/permutations/fetch.h"
#include "cpu/permutations/registers.h"
#include "cpu/permutations/strips.h"

namespace batchops::cpu {
namespace {

enum class Indexed { kNeither, kSource, kDestination };

// Past this size a line is unlikely to be in the cache, and random cells are fetched ahead.
constexpr int64_t kCachedLineBytes = 1 << 20;
// A loop over words is so short that the core overlaps the misses of its own caches unaided.
constexpr int64_t kCachedLineOfWords = 8 << 20;

// The loops over one tile, in the order that suits its layout.
template <Indexed Side, typename Index, typename Copy>
struct TileLoops {
  static constexpr auto kIndexed = Side == Indexed::kSource ? &Axis::src : &Axis::dst;

  Tile tile;
  TileIndices<Index> indices;
  Copy copy;

  BATCHOPS_INLINE int64_t index(int64_t line, int64_t i) const {
    return Side == Indexed::kNeither ? i : indices.data[line * indices.line_step + i];
  }

  BATCHOPS_INLINE char* to(int64_t line, int64_t i) const {
    const int64_t entry = Side == Indexed::kDestination ? index(line, i) : i;
    return tile.dst + line * tile.lines.dst + entry * tile.entries.dst;
  }

  BATCHOPS_INLINE const char* from(int64_t line, int64_t i) const {
    const int64_t entry = Side == Indexed::kSource ? index(line, i) : i;
    return tile.src + line * tile.lines.src + entry * tile.entries.src;
  }

  BATCHOPS_INLINE void along_lines() const {
    const LineFetcher fetch(indices.n, tile.entries.size, tile.lines.*kIndexed,
                            tile.entries.*kIndexed);
    const char* const indexed = Side == Indexed::kSource ? tile.src : tile.dst;
    for (int64_t line = 0; line < tile.lines.size; ++line) {
      fetch(line, indexed + line * tile.lines.*kIndexed);
#pragma GCC unroll 4
      for (int64_t i = 0; i < tile.entries.size; ++i) copy(to(line, i), from(line, i));
    }
  }

  BATCHOPS_INLINE void along_lines_fetching_ahead() const {
    const int64_t bytes = tile.cell.bytes(), last = tile.entries.size - 1;
    const int64_t ahead = std::clamp<int64_t>(kFetchAheadBytes / bytes, 1, 48);
    const Axis pieces = tile.cell.pieces;
    const int64_t step = pieces.*kIndexed;
    const int64_t strided_bytes =
        step > kCacheLineBytes ? 0 : std::min(pieces.size * step, kFetchAheadBytes);
    for (int64_t line = 0; line < tile.lines.size; ++line) {
      for (int64_t i = 0; i <= last; ++i) {
        const int64_t coming = std::min(i + ahead, last);
        const char* const cell = Side == Indexed::kSource ? from(line, coming) : to(line, coming);
        if constexpr (std::is_same_v<Copy, StridedCopy>) fetch_range(cell, strided_bytes);
        copy_and_fetch(copy, to(line, i), from(line, i), cell);
      }
    }
  }

  // Neighbouring lines share cache lines, so they are moved together.
  BATCHOPS_INLINE void across_lines(int64_t first, int64_t end, int64_t first_entry) const {
    for (int64_t i = first_entry; i < tile.entries.size; ++i) {
#pragma GCC unroll 4
      for (int64_t line = first; line < end; ++line) copy(to(line, i), from(line, i));
    }
  }

  // The source is contiguous across lines and the destination along them.
  template <typename T>
  BATCHOPS_INLINE void in_squares() const {
    constexpr int kBytes = sizeof(T), kSide = Squares<T>::kSide, kBand = kCacheLineBytes / kBytes;
    int64_t first_line = 0, first_entry = 0;
    if (Side == Indexed::kSource && tile.lines.size == kSide &&
        tile.entries.src == kSquareRowBytes) {
      first_entry = Strip<T>::gather(tile.dst, tile.lines.dst, tile.src, indices.data,
                                     tile.entries.size, tile.cell.bypass_cache);
    } else if (Side == Indexed::kNeither && tile.entries.size == kSide &&
               tile.lines.dst == kSquareRowBytes) {
      first_line = Strip<T>::stage(tile.dst, tile.src, tile.entries.src, tile.lines.size);
    }
    const int64_t lines = tile.lines.size / kSide * kSide,
                  entries = tile.entries.size / kSide * kSide;
    for (int64_t band = first_line; band < lines; band += kBand) {
      for (int64_t i = first_entry; i < entries; i += kSide) {
        for (int64_t line = band; line < std::min(band + kBand, lines); line += kSide) {
          const auto square = Squares<T>::transposed(
              [&](int j) { return load<Vec<T, kSide>>(from(0, i + j) + line * kBytes); });
#pragma GCC unroll 16
          for (int j = 0; j < kSide; ++j) store(to(line + j, 0) + i * kBytes, square.rows[j]);
        }
      }
    }
    across_lines(0, lines, entries);
    if (lines < tile.lines.size) across_lines(lines, tile.lines.size, 0);
  }
};

template <Indexed Side, typename Index, typename Copy>
void move_cells(const Tile& tile, TileIndices<Index> indices, Copy copy) {
  TileLoops<Side, Index, Copy> loops{tile, indices, copy};
  const Axis lines = tile.lines, entries = tile.entries;
  const int64_t cached_line_bytes = tile.cell.is_word() ? kCachedLineOfWords : kCachedLineBytes;

  if constexpr (requires { typename Copy::Word; }) {
    constexpr int64_t kBytes = sizeof(typename Copy::Word);
    if (Side != Indexed::kDestination && indices.line_step == 0 && lines.size > 1 &&
        lines.src == kBytes && entries.dst == kBytes) {
      return loops.template in_squares<typename Copy::Word>();
    }
    if (entries.dst == kBytes && entries.src == kBytes && indices.n * kBytes <= cached_line_bytes) {
      loops.tile.entries.dst = loops.tile.entries.src = kBytes;  // known steps fold into addressing
      return loops.along_lines();
    }
  }

  const bool src_interleaves = lines.src != 0 && lines.src < entries.src;
  const bool stays_cached =
      Side == Indexed::kSource && indices.n <= kLongestUnstagedLine && entries.size >= 4;
  if (lines.size > 1 && ((src_interleaves && !stays_cached) || lines.dst < entries.dst)) {
    const int64_t band = src_interleaves && lines.dst < entries.dst ? lines.size : 16;
    for (int64_t line = 0; line < lines.size; line += band) {
      loops.across_lines(line, std::min(line + band, lines.size), 0);
    }
  } else if (tile.cell.bypass_cache || indices.n * entries.*loops.kIndexed > cached_line_bytes) {
    loops.along_lines_fetching_ahead();
  } else {
    loops.along_lines();
  }
}

template <Indexed Side, typename Index>
void move_tile(const Tile& tile, TileIndices<Index> indices) {
  visit_cell_copy(tile.cell, [&](auto copy) { move_cells<Side>(tile, indices, copy); });
  if (tile.cell.bypass_cache) finish_bypassing_cache();
}

}  // namespace

void copy_tile(const Tile& tile) {
  Tile merged = tile;
  // The pieces of a band become lines, so that squares can transpose them.
  if (tile.cell.pieces.size > 1 && tile.cell.pieces.src > tile.entries.src &&
      tile.entries.size > 1) {
    merged.lines = std::exchange(merged.cell.pieces, {1, 0, 0});
    for (int64_t line = 0; line < tile.lines.size; ++line) {
      merged.dst = tile.dst + line * tile.lines.dst, merged.src = tile.src + line * tile.lines.src;
      copy_tile(merged);
    }
    return;
  }
  // Whatever is contiguous on both sides joins the cell.
  for (Axis* axis : {&merged.entries, &merged.lines}) {
    if (merged.cell.pieces.size > 1 || !axis->is_packed(merged.cell.piece_bytes)) break;
    merged.cell.piece_bytes *= std::exchange(axis->size, 1);
  }
  // A copy is the same with its two loops exchanged, and squares want this one of the two orders.
  if (merged.lines.size > 1 && merged.lines.dst < merged.entries.dst)
    std::swap(merged.lines, merged.entries);
  move_tile<Indexed::kNeither, uint32_t>(merged, {});
}

template <typename Index>
void gather_tile(const Tile& tile, TileIndices<Index> indices) {
  if constexpr (std::is_same_v<Index, uint32_t>) {
    if (fits_registers(indices.n, tile.entries, tile.cell))
      return gather_in_registers(tile, indices);
  }
  move_tile<Indexed::kSource>(tile, indices);
}

template <typename Index>
void scatter_tile(const Tile& tile, TileIndices<Index> indices) {
  move_tile<Indexed::kDestination>(tile, indices);
}

template void gather_tile(const Tile&, TileIndices<uint32_t>);
template void gather_tile(const Tile&, TileIndices<uint64_t>);
template void scatter_tile(const Tile&, TileIndices<uint32_t>);
template void scatter_tile(const Tile&, TileIndices<uint64_t>);

}  // namespace batchops::cpu
