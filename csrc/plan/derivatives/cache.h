// Checks a call's shapes against its program, and plans each distinct call once.
#pragma once

#include <memory>
#include <string_view>

#include "plan/derivatives/plan.h"

namespace batchops::derivatives {

struct Task {
  enum class Kind { kDerivatives, kBackward, kParameterJacobian, kParameterJacobianBackward };
  Kind kind = Kind::kDerivatives;
  // Both ascend. The first numbers the parameters, and the second the inputs and then those.
  Ints jacobians{}, gradients{};
};

struct Planned {
  Program program;
  Plan plan;
};

std::shared_ptr<const Planned> find_plan(const Task& task, std::string_view text, Ints input_widths,
                                         std::span<const Ints> parameter_shapes,
                                         Processor processor);

}  // namespace batchops::derivatives
