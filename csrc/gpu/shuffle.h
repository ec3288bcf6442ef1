// Draws permutations and applies them, for several tensors in one launch.
#pragma once

#include "gpu/draw.h"
#include "gpu/move.h"

namespace batchops {
namespace gpu {

template <typename Unit>
GPU_FUNCTION void shuffle(GPU_GLOBAL char* dst, const GPU_GLOBAL char* src,
                          const GPU_GLOBAL int64_t* keys, GPU_PARAMS ShuffleParams& params,
                          GPU_SHARED uint32_t* tile, Position at) {
  const Share share = share_of(at.block, params.block_ends);
  GPU_PARAMS Move& move = params.moves[share.move];
  for (int64_t number = share.first_task; number < move.tasks.count; number += share.task_step) {
    const Task task = task_at(number, move.tasks);
    const DrawnRows rows = {&params.sources[share.move], keys, keys, false, tile, task.first_row};
    block_draw(rows, uint32_t(task.rows), at.index);
    block_move<Unit>(dst, src, move, params.loops, task, rows, false, at.index);
  }
}

}  // namespace gpu
}  // namespace batchops
