// Plans for the derivative ops.
#pragma once

#include <vector>

#include "plan/derivatives/plan.h"

namespace batchops::derivatives {

// What a plan is made for. The program has passed check_shapes.
struct Problem {
  const Program& program;
  Ints input_widths;
  int parameter_count;
  Processor processor;
};

// Loads the inputs, and stores one result for each quantity wanted.
Plan plan_derivatives(const Problem& problem);

// Loads the inputs and then the gradient of each result, and stores the gradient of each needed
// input. `needed` flags the inputs and then the parameters.
Plan plan_backward(const Problem& problem, const std::vector<bool>& needed);

// Loads the inputs and stores nothing: the results are its outer products. `chosen` flags the
// parameters.
Plan plan_parameter_jacobian(const Problem& problem, const std::vector<bool>& chosen);

// Like plan_backward, but it reads the results' gradients as matrices, and only on the CPU.
Plan plan_parameter_jacobian_backward(const Problem& problem, const std::vector<bool>& chosen,
                                      const std::vector<bool>& needed);

}  // namespace batchops::derivatives
