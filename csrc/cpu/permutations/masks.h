// Checks short permutations exactly, a vector of indices at a time. Each index shifts a 1 to its
// place in a mask, or out of it. n indices set all n bits only if they are a permutation.
#pragma once

#include "plan/permute.h"

namespace batchops::cpu {

bool suits_masks(const IndexRows& perm, int64_t n);

// Throws as check_permutations does, for rows [begin, end) of a `perm` that suits.
void check_by_masks(const IndexRows& perm, int64_t begin, int64_t end);

}  // namespace batchops::cpu
