// The innermost loops of a permutation: a few lines of evenly spaced cells.
#pragma once

#include "plan/permute.h"

namespace batchops::cpu {

// Up to this many entries, lines that interleave in the source are read where they lie.
constexpr int64_t kLongestUnstagedLine = 64;

struct Tile {
  char* dst;
  const char* src;
  Axis lines, entries;
  Cell cell;
};

template <typename Index>
struct TileIndices {
  const Index* data;
  int64_t line_step;  // 0 if the lines share one row of indices
  int64_t n;          // every index is below this
};

// dst[line][i] = src[line][i]
void copy_tile(const Tile& tile);

// dst[line][i] = src[line][indices[line][i]]
template <typename Index>
void gather_tile(const Tile& tile, TileIndices<Index> indices);

// dst[line][indices[line][i]] = src[line][i]
template <typename Index>
void scatter_tile(const Tile& tile, TileIndices<Index> indices);

}  // namespace batchops::cpu
