// What the kernels of own_rows.h work on.
#pragma once

#include "plan/permute.h"

namespace batchops::cpu {

// Evenly spaced lines of `n` words. Line i has row `first_row + i` of the indices.
struct WordLines {
  char* dst;
  const char* src;
  Axis lines, entries;
  int64_t n, first_row;
};

// One that checks its indices throws as check_permutations does.
using LineKernel = void (*)(const WordLines&, const IndexRows&);

}  // namespace batchops::cpu
