// Second derivatives from tangents and adjoints. An output's is the sum over all nodes of what each
// adds of its own, weighted by its adjoint, so no second derivative passes through a matrix.
#pragma once

#include <map>
#include <vector>

#include "plan/derivatives/calculus.h"

namespace batchops::derivatives {

// Which nodes add their part to a block of entries at once. The rest go entry by entry.
enum class Blocked {
  kNone,
  kUniform,  // those with uniform tangents, whose part is a product with a derived matrix
  kAll,      // the others too, through kDots, which has no derivative
};

// For each output, one entry for each list of pairs of columns. `adjoints` holds each output's
// adjoint at each node.
Table second_from_adjoints(Graph& graph, ForwardMode& forward,
                           const std::vector<std::map<int, int>>& adjoints,
                           const std::vector<std::vector<Link>>& entries, Blocked blocked);

}  // namespace batchops::derivatives
