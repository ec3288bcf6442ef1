// Plans for the three derivative ops. The program has passed check_shapes.
#pragma once

#include <vector>

#include "plan/derivatives/plan.h"

namespace batchops::derivatives {

// Loads the inputs, and stores one result for each quantity wanted.
Plan plan_derivatives(const Program& program, Ints input_widths);

// Loads the inputs and then the gradient of each result, and stores the gradient of each needed
// input. `needed` flags the inputs and then the parameters.
Plan plan_backward(const Program& program, Ints input_widths, const std::vector<bool>& needed);

// Loads the inputs and stores nothing: the results are its outer products. `needed` flags the
// parameters.
Plan plan_parameter_jacobian(const Program& program, Ints input_widths,
                             const std::vector<bool>& needed);

}  // namespace batchops::derivatives
