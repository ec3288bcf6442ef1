// Turns a graph into a plan: drops dead nodes, orders and merges the rest, and gives them slots.
#pragma once

#include <vector>

#include "plan/derivatives/graph.h"

namespace batchops::derivatives {

// No node may be differentiated afterwards. The tables name nodes, where those of the plan will
// name slots.
Plan schedule(Graph& graph, std::vector<Table> loads, std::vector<Table> stores,
              const std::vector<int>& outers);

}  // namespace batchops::derivatives
