// Chooses how the CPU carries out a permutation. No choice here changes the result.
#pragma once

#include "cpu/permutations/draw.h"
#include "plan/permute.h"

namespace batchops::cpu {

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
  int64_t tile_groups;  // rows of indices held at once
  int64_t cell_slices;  // for kCycles, the tasks that share each cell
  bool bypass_cache;
  // The fewest entries, and the fewest lines, that are worth a thread.
  int64_t entry_grain, line_grain;
};

Schedule choose_schedule(const PermutePlan& plan, bool scatter, int64_t threads);

}  // namespace batchops::cpu
