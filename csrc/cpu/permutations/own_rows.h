// Where each stored index moves only one word, reading it costs as much as the move. So it is read
// once, straight from the user's tensor, and checked on the way.
#pragma once

#include "plan/permute.h"

namespace batchops::cpu {

// Returns false, having done nothing, unless the plan is of that kind.
bool permute_by_own_rows(const PermutePlan& plan, const IndexRows& perm, bool scatter, bool check);

}  // namespace batchops::cpu
