// Turns the plan of a permutation into the Move that a kernel takes.
#pragma once

#include "gpu/permutation_params.h"
#include "ops/gpu/launch.h"
#include "ops/gpu/permutations.h"

namespace batchops::gpu {

// The widest word, up to 16 bytes, to which every cell is aligned on both sides.
int64_t unit_bytes_of(const Job& job);

// An upper bound on the loops that plan_move adds.
int64_t loop_count_of(const PermutePlan& plan);

// `source` is null if the rows are not drawn.
Move plan_move(const PermutePlan& plan, int64_t unit_bytes, const RowSource* source,
               LoopWriter& loops);

// A row too long for one pass cannot be permuted in place, and is first copied to scratch.
inline bool needs_staging(const PermutePlan& plan) {
  return !plan.is_empty && plan.in_place && plan.n > kUnitsPerPass;
}

int64_t staged_bytes_of(const PermutePlan& plan);

// On the device of the jobs, unless `bytes` is 0.
std::optional<Tensor> allocate_stage(int64_t bytes, std::span<const Job> jobs);

// Copies, in one launch, the sources that need staging, and points their jobs at the copies. The
// jobs fit one launch, and their copies fit `stage`.
void stage_long_rows(cpu::WriteQueue& writes, std::span<Job> jobs,
                     const std::optional<Tensor>& stage, int64_t unit_bytes);

// The buffers of a launch of several moves. The kernel takes those of the first move, and reaches
// the others by offsets, which only CUDA allows.
class MoveBuffers {
 public:
  // In place, the kernel ignores its source, and `filler` is bound there instead.
  void add(const Job& job, Move& move, const Tensor& filler);
  std::vector<Tensor> list(const std::vector<Tensor>& fixed = {}) const;

 private:
  std::vector<Tensor> tensors_;
};

}  // namespace batchops::gpu
