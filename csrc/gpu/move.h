// Moves a tensor's data by rows of indices from any source that has an entry_of.
#pragma once

#include "gpu/tasks.h"

namespace batchops {
namespace gpu {

// Every thread of the block calls this. A pass is read into registers before any of it is written.
// That keeps many loads in flight, and is safe in place, where a pass holds whole rows.
template <typename Unit, typename Rows>
GPU_FUNCTION void block_move(GPU_GLOBAL char* dst, const GPU_GLOBAL char* src,
                             GPU_PARAMS Move& move, GPU_PARAMS Loop* loops, BATCHOPS_IN(Task) task,
                             BATCHOPS_IN(Rows) rows, bool scatter, uint32_t thread_index) {
  // Metal assumes that two buffer arguments do not alias, so in place only one is used.
  const GPU_GLOBAL char* from = move.in_place ? dst + move.dst : src + move.src;
  for (int64_t first = task.first_item; first < task.end_item; first += task.item_step) {
    const int64_t end = smaller(first + move.tasks.pass_items, task.end_item);
    Unit units[kUnitsPerThread];
    int64_t targets[kUnitsPerThread];
    // A thread's units often belong to one wide cell, which is then located once.
    int64_t cell = -1, slab_start = 0, cell_dst = 0, cell_src = 0;
    GPU_UNROLL
    for (int slot = 0; slot < kUnitsPerThread; ++slot) {
      const int64_t item = first + slot * kBlockThreads + thread_index;
      targets[slot] = -1;
      if (item >= end) continue;
      const Division in_slab = divide(item, move.slab_units);
      if (in_slab.quotient != cell) {
        cell = in_slab.quotient;
        const Division entry = divide(cell, move.k), slab = divide(entry.quotient, move.slabs);
        const int64_t index = entry_of(rows, slab.quotient, entry.remainder);
        const ByteOffsets group = locate(slab.quotient, loops, move.groups);
        cell_dst = group.dst + locate(scatter ? index : entry.remainder, loops, move.entries).dst;
        cell_src = group.src + locate(scatter ? entry.remainder : index, loops, move.entries).src;
        slab_start = slab.remainder * move.slab_units.value;
      }
      if (slab_start + in_slab.remainder >= move.units) continue;
      const ByteOffsets unit = locate(slab_start + in_slab.remainder, loops, move.unit_loops);
      units[slot] = *reinterpret_cast<const GPU_GLOBAL Unit*>(from + (cell_src + unit.src));
      targets[slot] = cell_dst + unit.dst;
    }
    if (move.in_place) block_barrier();
    GPU_UNROLL
    for (int slot = 0; slot < kUnitsPerThread; ++slot) {
      if (targets[slot] >= 0)
        *reinterpret_cast<GPU_GLOBAL Unit*>(dst + (move.dst + targets[slot])) = units[slot];
    }
  }
}

// A block's share of a launch that carries several moves.
struct Share {
  int move;
  int64_t first_task, task_step;
};

GPU_FUNCTION Share share_of(uint32_t block, GPU_PARAMS int64_t* block_ends) {
  int move = 0;
  while (block >= block_ends[move]) ++move;
  const int64_t begin = move == 0 ? 0 : block_ends[move - 1];
  return {move, block - begin, block_ends[move] - begin};
}

}  // namespace gpu
}  // namespace batchops
