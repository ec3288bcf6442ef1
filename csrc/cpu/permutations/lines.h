// Moves whole lines, in any layout, by cutting them into tiles.
#pragma once

#include "cpu/permutations/draw.h"
#include "cpu/permutations/tile.h"

namespace batchops::cpu {

// Evenly spaced lines.
struct Lines {
  char* dst;
  const char* src;
  Axis axis = {1, 0, 0};
};

// How one line is laid out on each side of a move.
class LineLayout {
 public:
  LineLayout(Nest entries, Cell cell) : entries_(std::move(entries)), cell_(cell) {}

  // This layout with one side replaced by scratch memory, where cells lie `step` apart.
  LineLayout with_packed(int64_t Axis::* side, int64_t step) const {
    Cell cell = cell_;
    cell.pieces.*side = cell.piece_bytes;
    if (cell.pieces.is_packed(cell.piece_bytes))
      cell.piece_bytes *= std::exchange(cell.pieces.size, 1);
    if (side == &Axis::dst) cell.bypass_cache = false;
    return {entries_.with_packed(side, step), cell};
  }

  // Copies entries [first, first + count).
  void copy(Lines lines, int64_t first, int64_t count) const {
    for_each_tile(lines, first, count, 0, [&](Tile tile, Offsets start, int64_t, int64_t) {
      tile.dst += start.dst, tile.src += start.src;
      copy_tile(tile);
    });
  }

  // Moves entries [first, first + count) from the places that `indices` name, or to them.
  template <typename Index>
  void permute(Lines lines, int64_t first, int64_t count, TileIndices<Index> indices,
               bool scatter) const {
    int64_t Axis::* const indexed = scatter ? &Axis::dst : &Axis::src;
    const bool evenly_spaced = entries_.is_evenly_spaced(indexed);
    const auto move = [&](Tile tile, Offsets start, int64_t first_index, int64_t index_step) {
      scatter ? void(tile.src += start.src) : void(tile.dst += start.dst);
      const TileIndices<Index> part{indices.data + first_index, index_step, indices.n};
      if (!evenly_spaced) return permute_by_offsets(tile, part, scatter);
      scatter ? scatter_tile(tile, part) : gather_tile(tile, part);
    };
    for_each_tile(lines, first, count, indices.line_step, move, indexed);
  }

 private:
  // Calls visit(tile, its first entry's offsets, its first index, the step between its lines'
  // indices). A line of many short runs is one tile, with the runs as its lines.
  template <typename Visit>
  void for_each_tile(Lines lines, int64_t first, int64_t count, int64_t index_step,
                     const Visit& visit, int64_t Axis::* indexed = nullptr) const {
    entries_.for_each_block(first, count, [&](int64_t done, Offsets start, Axis runs, Axis run) {
      if (runs.size <= lines.axis.size) {
        for (int64_t i = 0; i < runs.size; ++i) {
          visit({lines.dst, lines.src, lines.axis, run, cell_},
                {start.dst + i * runs.dst, start.src + i * runs.src}, done + i * run.size,
                index_step);
        }
        return;
      }
      if (indexed) runs.*indexed = 0;
      for (int64_t i = 0; i < lines.axis.size; ++i) {
        visit({lines.dst + i * lines.axis.dst, lines.src + i * lines.axis.src, runs, run, cell_},
              start, done + i * index_step, run.size);
      }
    });
  }

  // Where several dims are permuted as one but no single stride steps through them, each index is
  // first turned into a byte offset.
  template <typename Index>
  void permute_by_offsets(const Tile& tile, TileIndices<Index> indices, bool scatter) const {
    constexpr int64_t kBatch = 256;
    uint64_t offsets[kBatch];
    const int64_t lines_at_once = indices.line_step == 0 ? tile.lines.size : 1;
    for (int64_t line = 0; line < tile.lines.size; line += lines_at_once) {
      for (int64_t first = 0; first < tile.entries.size; first += kBatch) {
        Tile part = tile;
        part.lines.size = lines_at_once;
        part.entries.size = std::min(kBatch, tile.entries.size - first);
        part.dst += line * tile.lines.dst + (scatter ? 0 : first * tile.entries.dst);
        part.src += line * tile.lines.src + (scatter ? first * tile.entries.src : 0);
        (scatter ? part.entries.dst : part.entries.src) = 1;
        for (int64_t i = 0; i < part.entries.size; ++i) {
          const Offsets at = entries_.offsets(indices.data[line * indices.line_step + first + i]);
          offsets[i] = scatter ? at.dst : at.src;
        }
        const TileIndices<uint64_t> in_bytes{offsets, 0, indices.n * cell_.bytes()};
        scatter ? scatter_tile(part, in_bytes) : gather_tile(part, in_bytes);
      }
    }
  }

  Nest entries_;
  Cell cell_;
};

}  // namespace batchops::cpu
