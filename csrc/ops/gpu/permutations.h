// The launchers of the permutation kernels. Each takes a plan that csrc/plan has checked.
#pragma once

#include "abi/job.h"
#include "cpu/write_queue.h"

namespace batchops::gpu {

// `keys`, `lengths` and `out` are contiguous.
void randperm(const RandpermPlan& plan, const Tensor& keys, const std::optional<Tensor>& lengths,
              const Tensor& out);

// Runs the jobs in order, as many in each launch as can go together.
void queue_shuffles(cpu::WriteQueue& writes, std::span<const Job> jobs, const Tensor& keys);

// Device memory that serves any one of these jobs, if any needs some.
std::optional<Tensor> allocate_stage(std::span<const Job> jobs);

void queue_permute(cpu::WriteQueue& writes, Job job, const std::optional<Tensor>& stage,
                   const Tensor& perm, const IndexRows& rows, bool inverse);

// Whether each row holds distinct indices below `n`. Unless `wait`, returns true at once, and a
// fault becomes a device-side assertion.
bool check_permutations(const Tensor& perm, const IndexRows& rows, int64_t n, bool wait);

}  // namespace batchops::gpu
