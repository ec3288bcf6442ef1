#include <torch/csrc/stable/ops.h>

#include "ops/gpu/moves.h"
#include "ops/gpu/tasks.h"
#include "plan/rounding.h"

namespace batchops::gpu {
namespace {

StoredRows plan_stored_rows(const IndexRows& rows, int64_t n, LoopWriter& loops) {
  return visit_integer_type(rows.type, [&]<typename Index>(Index) {
    return StoredRows{n, sizeof(Index), std::is_signed_v<Index>, divisor_of(rows.count),
                      loops.add(rows.entries)};
  });
}

}  // namespace

std::optional<Tensor> allocate_stage(std::span<const Job> jobs) {
  int64_t bytes = 0;
  for (const Job& job : jobs) bytes = std::max(bytes, staged_bytes_of(job.plan));
  return allocate_stage(bytes, jobs);
}

void queue_permute(cpu::WriteQueue& writes, Job job, const std::optional<Tensor>& stage,
                   const Tensor& perm, const IndexRows& rows, bool inverse) {
  if (job.plan.is_empty) return;
  const int64_t unit_bytes = unit_bytes_of(job);
  stage_long_rows(writes, {&job, 1}, stage, unit_bytes);
  PermuteParams params{};
  LoopWriter loops(params.loops);
  params.move = plan_move(job.plan, unit_bytes, nullptr, loops);
  params.perm = plan_stored_rows(rows, job.plan.n, loops);
  params.scatter = inverse;
  MoveBuffers buffers;
  buffers.add(job, params.move, perm);
  queue_launch(writes, "permute_" + std::to_string(unit_bytes), buffers.list({perm}), params,
               {blocks_for(params.move.tasks.count)});
}

bool check_permutations(const Tensor& perm, const IndexRows& rows, int64_t n, bool wait) {
  if (rows.rows == 0 || rows.count == 0) return true;
  // Comparing every pair is cheaper than a bit for each index if rows are short or sparse.
  const bool compare = rows.count <= 16 || rows.count <= n / 64 / rows.count;
  const int64_t sizes[] = {rows.rows, n};
  const int64_t words =
      1 + (compare ? 0 : ceil_div(checked_product(sizes, "the range of perm"), 32));
  const Tensor flags = allocate({&words, 1}, aoti_torch_dtype_int32(), device_of(perm));
  set_to_zero(flags);

  CheckParams params{};
  LoopWriter loops(params.loops);
  params.perm = plan_stored_rows(rows, n, loops);
  params.indices = rows.rows * rows.count;
  params.compare = compare;
  params.fail_on_device = !wait;
  launch("permute_check", {flags, perm}, params,
         {blocks_for(ceil_div(params.indices, kUnitsPerPass))});
  if (!wait) return true;
  Tensor all = flags;
  const Tensor fault = copy_to_cpu(torch::stable::narrow(all, 0, 0, 1));
  return *static_cast<const int32_t*>(fault.data_ptr()) == 0;
}

}  // namespace batchops::gpu
