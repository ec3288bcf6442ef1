// Where each stored index moves one word, and neighbouring rows of indices or lines of data share
// cache lines, as with a permutation for each column: a band of lines is moved side by side.
#pragma once

#include "cpu/write_queue.h"
#include "plan/permute.h"

namespace batchops::cpu {

// Returns false, having queued nothing, unless the plan is of that kind. It checks no index, but
// follows none that is out of range.
bool queue_across_lines(WriteQueue& writes, const PermutePlan& plan, const IndexRows& perm,
                        bool scatter);

}  // namespace batchops::cpu
