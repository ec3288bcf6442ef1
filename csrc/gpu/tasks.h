// The share of the rows that one block takes at a time.
#pragma once

#include "gpu/dialect.h"
#include "gpu/permutation_params.h"

namespace batchops {
namespace gpu {

struct Task {
  int64_t first_row, rows;
  int64_t first_item, end_item, item_step;  // where its passes start
};

GPU_FUNCTION Task task_at(int64_t number, GPU_PARAMS Tasks& tasks) {
  const int64_t tile = tasks.parts == 1 ? number : number / tasks.parts;
  const int64_t part = number - tile * tasks.parts, first_row = tile * tasks.tile_rows;
  const int64_t rows = smaller(tasks.tile_rows, tasks.rows - first_row);
  return {first_row, rows, first_row * tasks.row_items + part * tasks.pass_items,
          (first_row + rows) * tasks.row_items, tasks.parts * tasks.pass_items};
}

}  // namespace gpu
}  // namespace batchops
