// The parameters and shared memory of the permutation kernels.
#pragma once

#include "gpu/params.h"

namespace batchops {
namespace gpu {

// A thread holds this many units in registers between reading and writing them.
BATCHOPS_CONSTANT int kUnitsPerThread = 8;
BATCHOPS_CONSTANT int kUnitsPerPass = kUnitsPerThread * kBlockThreads;

// Up to this many steps, a thread finds its entry by following it through the swaps. Beyond, one
// thread makes the swaps of each row.
BATCHOPS_CONSTANT int kMostTracedSteps = 32;

// Rows of up to this many entries are sorted as they are drawn.
BATCHOPS_CONSTANT int kMostSortedEntries = 1024;

BATCHOPS_CONSTANT int kRowTileWords = 6 * 1024;

// For each row of a tile: the swaps of a short row, or the round keys of a long one.
struct RowTile {
  uint32_t words[kRowTileWords];
};

struct SortingRowTile {
  RowTile rows;
  int64_t entries[kMostSortedEntries];
};

// Which rows of the stream to draw.
struct RowSource {
  int64_t n, k, inverse, row_offset;
  Divisor rows_per_key;
  int64_t is_named, name_hash;
  int64_t blocks_per_row;  // of Philox
  int64_t row_words;       // of the tile
  int64_t is_swapped;      // or else traced
};

// Rows are cut into tiles, and a tile's items into passes. A task is every `parts`-th pass of one
// tile, so that a few long rows still fill the GPU.
struct Tasks {
  int64_t rows, row_items, tile_rows, pass_items, parts, count;
};

struct RandpermParams {
  RowSource source;
  Tasks tasks;
  Divisor k;
  int64_t index_bytes, has_lengths, sort;
};

// One tensor to permute. A unit is the widest aligned word that its layout allows, and the units
// that move together are cut into slabs. Items run over (group, slab, entry, unit of the slab).
struct Move {
  int64_t dst, src;  // byte offsets from the buffers
  Tasks tasks;
  Divisor slab_units, k, slabs;
  int64_t units;
  LoopRange groups, entries, unit_loops;
  int64_t in_place;
};

BATCHOPS_CONSTANT int kMovesPerLaunch = 8;
BATCHOPS_CONSTANT int kLoopsPerLaunch = 36;

struct ShuffleParams {
  int64_t block_ends[kMovesPerLaunch];  // each move takes a run of the grid
  Move moves[kMovesPerLaunch];
  RowSource sources[kMovesPerLaunch];
  Loop loops[kLoopsPerLaunch];
};

// Plain copies, to the scratch from which long rows are permuted in place.
struct StageParams {
  int64_t block_ends[kMovesPerLaunch];
  Move moves[kMovesPerLaunch];
  Loop loops[kLoopsPerLaunch];
};

// A user's index tensor.
struct StoredRows {
  int64_t n, index_bytes, is_signed;
  Divisor k;
  LoopRange loops;
};

struct PermuteParams {
  Move move;
  StoredRows perm;
  int64_t scatter;
  Loop loops[kLoopsPerLaunch];
};

struct CheckParams {
  StoredRows perm;
  int64_t indices, compare, fail_on_device;
  Loop loops[kLoopsPerLaunch];
};

}  // namespace gpu
}  // namespace batchops
