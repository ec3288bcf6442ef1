// Runs a derivative plan on a GPU. The arguments have passed the checks in csrc/ops/derivatives.
#pragma once

#include <map>

#include "abi/tensors.h"
#include "plan/derivatives/plan.h"

namespace batchops::gpu {

struct PlanTensors {
  std::vector<Tensor> inputs, parameters, gradients{};
  std::vector<Tensor> stores{};  // new tensors, one for each of the plan's tables
  // New tensors for the outer products, by parameter: gradients, or with `each_sample` Jacobians.
  std::map<int64_t, Tensor> outers{};
  bool each_sample = false;
};

void run_plan(const derivatives::Plan& plan, PlanTensors tensors);

}  // namespace batchops::gpu
