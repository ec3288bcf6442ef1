// Splits a table into parts that move between a row and the slots as whole vectors.
#pragma once

#include <vector>

#include "plan/derivatives/plan.h"

namespace batchops::derivatives {

// `wrt_count` is the size of the results' last dims, from which the parts' steps come.
std::vector<TablePart> parts_of(const Table& table, int64_t wrt_count);

}  // namespace batchops::derivatives
