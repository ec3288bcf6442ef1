// Chooses where a plan's tiles live, how many samples each holds, and how many blocks run them.
#pragma once

#include "plan/derivatives/plan.h"

namespace batchops::gpu {

enum class Home {
  kOnChip,   // in shared memory
  kOffChip,  // in global memory, with one stretch for each block
  kWide,     // side by side in global memory, as matrices that torch can multiply
};

struct Demand {
  int64_t samples, rows, real_bytes;
  int64_t partial_sums;  // that each block keeps
  bool is_metal;
};

// Steps and sizes are in quads, as in TileParams.
struct Tiling {
  Home home;
  int64_t blocks, quad_shift, panel_depth;
  int64_t quad_step, row_step = 1, block_step = 0;
  int64_t shared_quads, workspace_quads = 0;
};

Tiling choose_tiling(const derivatives::Plan& plan, const Demand& demand);

// In a wide plan, whether torch does this matrix product.
bool is_large_product(const derivatives::Instruction& instruction);

}  // namespace batchops::gpu
