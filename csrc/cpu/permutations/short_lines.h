// A short line of four-byte words is permuted in registers, by indices that are read as vectors
// straight from the user's tensor. No index is ever used as an address.
#pragma once

#include "cpu/permutations/word_lines.h"

namespace batchops::cpu {

// Gathers packed lines by whole, packed rows of indices. It reads all of a line before it writes
// any, so it serves in place too. Null if this instruction set has none for lines of `n`.
LineKernel short_line_kernel(const IndexRows& perm, int64_t n, bool check);

}  // namespace batchops::cpu
