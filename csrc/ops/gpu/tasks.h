// Cuts rows of work into the tasks that blocks take.
#pragma once

#include "gpu/permutation_params.h"
#include "plan/randperm.h"

namespace batchops::gpu {

RowSource plan_row_source(const Stream& stream, int64_t n, int64_t k, bool has_lengths);

// `source` is null if the rows are not drawn.
Tasks plan_tasks(int64_t rows, int64_t row_items, int64_t pass_items, const RowSource* source);

inline int64_t tile_bytes(const Tasks& tasks, const RowSource& source) {
  return tasks.tile_rows * source.row_words * sizeof(uint32_t);
}

}  // namespace batchops::gpu
