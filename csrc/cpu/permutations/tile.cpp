#include "cpu/permutations/tile.h"

#include "cpu/permutations/cells.h"

namespace batchops::cpu {
namespace {

enum class Indexed { kNeither, kSource, kDestination };

// Past this size a line is unlikely to be in the cache, and random cells are fetched ahead.
constexpr int64_t kCachedLineBytes = 1 << 20;

template <Indexed Side, typename Index, typename Copy>
void move_cells(const Tile tile, const TileIndices<Index> indices, const Copy copy) {
  const Axis lines = tile.lines, entries = tile.entries;
  const auto move = [=](int64_t line, int64_t i, int64_t dst_step, int64_t src_step) {
    const int64_t index = Side == Indexed::kNeither ? i : indices.data[line * indices.line_step + i];
    copy(tile.dst + line * lines.dst + (Side == Indexed::kDestination ? index : i) * dst_step,
         tile.src + line * lines.src + (Side == Indexed::kSource ? index : i) * src_step);
  };
  const auto move_lines = [=](int64_t dst_step, int64_t src_step) {
    for (int64_t line = 0; line < lines.size; ++line) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < entries.size; ++i) move(line, i, dst_step, src_step);
    }
  };

  const bool lines_interleave = Side == Indexed::kNeither ? lines.src < entries.src : lines.dst < entries.dst;
  if (lines.size > 1 && lines_interleave) {
    for (int64_t i = 0; i < entries.size; ++i) {
      for (int64_t line = 0; line < lines.size; ++line) move(line, i, entries.dst, entries.src);
    }
    return;
  }

  const int64_t indexed_step = Side == Indexed::kSource ? entries.src : entries.dst;
  if (Side != Indexed::kNeither && indices.n * indexed_step > kCachedLineBytes) {
    const int64_t fetched = std::min<int64_t>(tile.cell.piece_bytes, 512);
    const int64_t ahead = std::clamp<int64_t>(2048 / tile.cell.piece_bytes, 1, 48);
    for (int64_t line = 0; line < lines.size; ++line) {
      const char* base = Side == Indexed::kSource ? tile.src + line * lines.src : tile.dst + line * lines.dst;
      const Index* row = indices.data + line * indices.line_step;
      for (int64_t i = 0; i < entries.size; ++i) {
        const char* coming = base + row[std::min(i + ahead, entries.size - 1)] * indexed_step;
        __builtin_prefetch(coming);
        if constexpr (std::is_same_v<Copy, LongCopy>) {
          for (int64_t b = kCacheLineBytes; b <= fetched; b += kCacheLineBytes) __builtin_prefetch(coming + b);
        }
        move(line, i, entries.dst, entries.src);
      }
    }
    return;
  }

  // Steps known at compile time fold into the addressing modes.
  if constexpr (requires { Copy::kBytes; }) {
    if (entries.dst == Copy::kBytes && entries.src == Copy::kBytes) {
      return move_lines(Copy::kBytes, Copy::kBytes);
    }
  }
  move_lines(entries.dst, entries.src);
}

template <Indexed Side, typename Index>
void move_tile(const Tile& tile, TileIndices<Index> indices) {
  visit_cell_copy(tile.cell, [&](auto copy) { move_cells<Side>(tile, indices, copy); });
}

#if defined(__AVX512F__)
// A line of up to 64 four-byte cells is held in registers and permuted there.
template <int Vectors>
void gather_in_registers(const Tile tile, const TileIndices<uint32_t> indices) {
  const uint64_t read = _bzhi_u64(~uint64_t{0}, indices.n);
  const uint64_t written = _bzhi_u64(~uint64_t{0}, tile.entries.size);
  for (int64_t line = 0; line < tile.lines.size; ++line) {
    __m512i cells[4] = {};
    for (int v = 0; v < Vectors; ++v) {
      cells[v] = _mm512_maskz_loadu_epi32(read >> 16 * v, tile.src + line * tile.lines.src + 64 * v);
    }
    for (int v = 0; v < Vectors; ++v) {
      const __m512i picks = _mm512_loadu_si512(indices.data + line * indices.line_step + 16 * v);
      __m512i picked = _mm512_permutex2var_epi32(cells[0], picks, cells[1]);
      if (Vectors > 2) {
        picked = _mm512_mask_mov_epi32(picked, _mm512_test_epi32_mask(picks, _mm512_set1_epi32(32)),
                                       _mm512_permutex2var_epi32(cells[2], picks, cells[3]));
      }
      _mm512_mask_storeu_epi32(tile.dst + line * tile.lines.dst + 64 * v, written >> 16 * v, picked);
    }
  }
}
#endif

}  // namespace

void copy_tile(const Tile& tile) {
  Tile merged = tile;
  // Whatever is contiguous on both sides joins the cell.
  for (Axis* axis : {&merged.entries, &merged.lines}) {
    if (merged.cell.pieces.size > 1 || !axis->is_packed(merged.cell.piece_bytes)) break;
    merged.cell.piece_bytes *= std::exchange(axis->size, 1);
  }
  move_tile<Indexed::kNeither, uint32_t>(merged, {});
}

template <typename Index>
void gather_tile(const Tile& tile, TileIndices<Index> indices) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<Index, uint32_t>) {
    if (indices.n <= 64 && tile.cell.bytes() == 4 && tile.cell.pieces.size == 1 &&
        tile.entries.dst == 4 && tile.entries.src == 4) {
      return (indices.n <= 16   ? gather_in_registers<1>
              : indices.n <= 32 ? gather_in_registers<2>
                                : gather_in_registers<4>)(tile, indices);
    }
  }
#endif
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
