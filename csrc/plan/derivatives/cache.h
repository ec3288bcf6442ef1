// Checks a call's shapes against its program, and plans each distinct call once.
#pragma once

#include <memory>
#include <string_view>

#include "plan/derivatives/plan.h"

namespace batchops::derivatives {

enum class Task { kDerivatives, kBackward, kParameterJacobian };

struct Planned {
  Program program;
  Plan plan;
};

// `chosen` lists, in ascending order, the tensors that get gradients or Jacobians. A backward
// numbers the inputs and then the parameters; a parameter Jacobian numbers the parameters.
std::shared_ptr<const Planned> find_plan(Task task, std::string_view text, Ints input_widths,
                                         std::span<const Ints> parameter_shapes, Ints chosen);

}  // namespace batchops::derivatives
