// One planned permutation, with the tensors that a back end needs to run it.
#pragma once

#include "abi/tensors.h"
#include "plan/permute.h"
#include "plan/randperm.h"

namespace batchops {

struct Job {
  Tensor dst, src;
  PermutePlan plan;
  Stream stream{};
  std::optional<uint64_t> name_hash{};
};

}  // namespace batchops
