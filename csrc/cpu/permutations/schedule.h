// Chooses how the CPU carries out a permutation. No choice here changes the result.
#pragma once

#include "cpu/permutations/draw.h"
#include "plan/permute.h"

namespace batchops::cpu {

// The most scratch that a thread takes to stage several lines at once.
constexpr int64_t kMostStagedBytes = 512 << 10;

// From one staged line to the next, for lines that are filled side by side.
int64_t staged_line_step(int64_t line_bytes);

enum class Method {
  kCycles,       // in place, large cells: follow the cycles
  kSharedLines,  // few lines: the threads share each one
  kLongLines,    // a line for each thread, with its indices made a tile at a time
  kTiles,        // whole rows of indices, applied to many lines at a time
};

// Scratch that lines are copied to before they are permuted out of it.
struct Stage {
  int64_t lines = 0;  // none if lines are permuted straight from the source
  int64_t line_step = 0, entry_step = 0;
  int64_t bytes = 0;
};

struct Schedule {
  Method method;
  Stage stage;
  int64_t tile_groups;      // rows of indices held at once
  bool split_by_group;      // or else the threads split the repeats
  bool tiles_cross_groups;  // or else the lines of a tile are repeats of one group
  int64_t tile_repeats;
  int64_t cell_slices;  // for kCycles, the tasks that share each cell
  bool bypass_cache;
  // The fewest entries, and the fewest lines, that are worth a thread.
  int64_t entry_grain, line_grain;
};

// Rows gathered from a column-major source would miss the cache at every element, so a band of
// columns is first transposed into the stage. Returns its width, or 0 for any other layout.
int64_t columns_per_band(const PermutePlan& plan);

// Gathers have the faster kernels, so one permutation that scatters many lines is inverted first.
bool suits_inverting(const PermutePlan& plan);

Schedule choose_schedule(const PermutePlan& plan, bool scatter, int64_t threads);

}  // namespace batchops::cpu
