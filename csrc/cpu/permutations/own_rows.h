// Where each stored index moves only one word, reading it costs as much as the move. So it is read
// once, straight from the user's tensor, and may be checked on the way.
#pragma once

#include "cpu/write_queue.h"
#include "plan/permute.h"

namespace batchops::cpu {

// Returns false, having queued nothing, unless the plan is of that kind.
bool queue_own_rows(WriteQueue& writes, const PermutePlan& plan, const IndexRows& perm,
                    bool scatter, bool check);

}  // namespace batchops::cpu
