// Writes rows of the stream to an index tensor.
#pragma once

#include "gpu/draw.h"

namespace batchops {
namespace gpu {

GPU_FUNCTION void store_index(GPU_GLOBAL char* out, int64_t position, int64_t bytes,
                              int64_t index) {
  if (bytes == 8) {
    reinterpret_cast<GPU_GLOBAL int64_t*>(out)[position] = index;
  } else if (bytes == 4) {
    reinterpret_cast<GPU_GLOBAL uint32_t*>(out)[position] = uint32_t(index);
  } else if (bytes == 2) {
    reinterpret_cast<GPU_GLOBAL uint16_t*>(out)[position] = uint16_t(index);
  } else {
    reinterpret_cast<GPU_GLOBAL uint8_t*>(out)[position] = uint8_t(index);
  }
}

// `unsorted` is used only when sorting, and a pass is then whole rows.
GPU_FUNCTION void randperm(GPU_GLOBAL char* out, const GPU_GLOBAL int64_t* keys,
                           const GPU_GLOBAL int64_t* lengths, GPU_PARAMS RandpermParams& params,
                           GPU_SHARED uint32_t* tile, GPU_SHARED int64_t* unsorted, Position at) {
  for (int64_t number = at.block; number < params.tasks.count; number += at.blocks) {
    const Task task = task_at(number, params.tasks);
    const DrawnRows rows = {&params.source,          keys, lengths,
                            params.has_lengths != 0, tile, task.first_row};
    block_draw(rows, uint32_t(task.rows), at.index);
    for (int64_t first = task.first_item; first < task.end_item; first += task.item_step) {
      const uint32_t count = uint32_t(smaller(params.tasks.pass_items, task.end_item - first));
      for (uint32_t i = at.index; i < count; i += kBlockThreads) {
        const Division item = divide(first + i, params.k);
        const int64_t entry = entry_of(rows, item.quotient, item.remainder);
        if (params.sort) {
          unsorted[i] = entry;
        } else {
          store_index(out, first + i, params.index_bytes, entry);
        }
      }
      if (!params.sort) continue;
      block_barrier();
      const uint32_t k = uint32_t(params.k.value);
      for (uint32_t i = at.index; i < count; i += kBlockThreads) {
        const uint32_t row_start = i / k * k;
        uint32_t rank = 0;
        for (uint32_t other = 0; other < k; ++other)
          rank += unsorted[row_start + other] < unsorted[i];
        store_index(out, first + row_start + rank, params.index_bytes, unsorted[i]);
      }
      block_barrier();
    }
  }
}

}  // namespace gpu
}  // namespace batchops
