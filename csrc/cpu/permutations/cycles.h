// Permutes large cells in place by following cycles, which reads and writes each cell once.
#pragma once

#include "cpu/permutations/cells.h"

namespace batchops::cpu {

// cells[i] = old cells[order[i]], for `bytes` bytes of cells that lie `step` apart. `order` is
// used up. If it repeats an index the result is unspecified, but the walk still ends.
template <typename Index>
void follow_cycles(char* cells, int64_t step, int64_t bytes, Index* order, int64_t n, char* spare) {
  const LongCopy copy{bytes};
  const int ahead = std::clamp<int64_t>(kFetchAheadBytes / bytes, 1, 16);
  for (Index start = 0; start < static_cast<Index>(n); ++start) {
    if (order[start] == start) continue;
    copy(spare, cells + start * step);
    Index hole = start, coming = order[start];
    for (int i = 0; i < ahead; ++i) coming = order[coming];
    for (Index next; next = std::exchange(order[hole], hole), order[next] != next; hole = next) {
      copy_and_fetch(copy, cells + hole * step, cells + next * step, cells + coming * step);
      coming = order[coming];
    }
    copy(cells + hole * step, spare);
  }
}

}  // namespace batchops::cpu
