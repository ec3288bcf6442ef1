#include "ops/gpu/derivatives/tiling.h"

#include <algorithm>

#include "gpu/derivative_params.h"
#include "plan/rounding.h"

namespace batchops::gpu {
namespace {

// An H100 has 132 multiprocessors. Tiles grow only while each would still get about two, and
// blocks that need memory of their own stop at the four that each can hold.
constexpr int64_t kFewestTiles = 256, kResidentBlocks = 4 * 132;
constexpr int64_t kMostQuadShift = 4;

constexpr int64_t kWorkspaceBytes = 128 << 20, kPartialSumBytes = 64 << 20;

// Past this, a tile's few samples no longer repay the staging of a matrix.
constexpr int64_t kMostFusedWeights = 128 * 128;

int64_t weights_of(const derivatives::Instruction& each) {
  return each.matrix.parameter < 0 ? 0 : int64_t{each.width} * each.depth;
}

// Pads the rows so that the eight threads of one shared-memory access, which count quads of samples
// and then rows, meet eight different banks.
int64_t padded_rows(int64_t rows, int64_t quad_shift) {
  return round_up(rows, 8) + std::max(8 >> quad_shift, 1);
}

}  // namespace

bool is_large_product(const derivatives::Instruction& instruction) {
  return weights_of(instruction) > kMostFusedWeights / 4;
}

Tiling choose_tiling(const derivatives::Plan& plan, const Demand& demand) {
  int64_t depth = 1, weights = 0;
  for (const derivatives::Instruction& each : plan.instructions) {
    if (each.op == derivatives::Op::kProduct) depth = std::max<int64_t>(depth, each.depth);
    weights = std::max(weights, weights_of(each));
  }
  const int64_t quad_bytes = kLanes * demand.real_bytes;
  const bool is_roomy = !demand.is_metal && demand.real_bytes == 4;
  const int64_t shallow = std::min<int64_t>(depth, kShallowPanelDepth);
  const int64_t deep = is_roomy ? std::min<int64_t>(depth, kDeepPanelDepth) : shallow;
  const auto tiles = [&](int64_t shift) { return ceil_div(demand.samples, kLanes << shift); };
  int64_t shift = kMostQuadShift;
  while (shift > 0 && tiles(shift) < kFewestTiles) --shift;

  const bool is_wide = weights > kMostFusedWeights;
  int64_t most_blocks = kMostBlocks;
  if (demand.partial_sums > 0 && !is_wide) {
    most_blocks = std::clamp<int64_t>(kPartialSumBytes / (demand.partial_sums * demand.real_bytes),
                                      1, kResidentBlocks);
  }
  const int64_t room =
      (demand.is_metal ? kMostMetalSharedBytes : kMostCudaSharedBytes) / quad_bytes;
  for (int64_t fitted = shift; fitted >= 0 && !is_wide; --fitted) {
    for (const int64_t panel_depth : {deep, shallow}) {
      const int64_t step = padded_rows(demand.rows, fitted);
      const int64_t shared = panel_depth * kPanelPitch + (step << fitted);
      if (shared > room) continue;
      return {.home = Home::kOnChip,
              .blocks = std::min(tiles(fitted), most_blocks),
              .quad_shift = fitted,
              .panel_depth = panel_depth,
              .quad_step = step,
              .shared_quads = shared};
    }
  }

  const int64_t affordable = std::max<int64_t>(kWorkspaceBytes / (demand.rows * quad_bytes), 1);
  while (shift > 0 && affordable >> shift < kResidentBlocks) --shift;
  if (!is_wide) most_blocks = std::min(most_blocks, kResidentBlocks);
  const int64_t blocks = std::min({tiles(shift), affordable >> shift, most_blocks});
  return {.home = is_wide ? Home::kWide : Home::kOffChip,
          .blocks = blocks,
          .quad_shift = shift,
          .panel_depth = deep,
          .quad_step = is_wide ? 1 : demand.rows,
          .row_step = is_wide ? blocks << shift : 1,
          .block_step = (is_wide ? 1 : demand.rows) << shift,
          .shared_quads = deep * kPanelPitch,
          .workspace_quads = demand.rows * blocks << shift};
}

}  // namespace batchops::gpu
