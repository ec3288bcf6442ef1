#include "ops/gpu/launch.h"
#include "ops/gpu/permutations.h"
#include "ops/gpu/tasks.h"

namespace batchops::gpu {
namespace {

Tensor sorted_rows(const Tensor& rows) {
  namespace abi = torch::stable::detail;
  StableIValue stack[] = {abi::from(rows), abi::from(int64_t{-1}), abi::from(false)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::sort", "", stack, TORCH_ABI_VERSION));
  const Tensor values = abi::to<Tensor>(stack[0]), indices = abi::to<Tensor>(stack[1]);
  return values;
}

}  // namespace

void randperm(const RandpermPlan& plan, const Tensor& keys, const std::optional<Tensor>& lengths,
              const Tensor& out) {
  if (plan.rows == 0 || plan.k == 0) return;
  if (plan.sort && plan.k > kMostSortedEntries) {
    RandpermPlan unsorted = plan;
    unsorted.sort = false;
    const Tensor rows = allocate(shape_of(out), aoti_torch_dtype_int64(), device_of(out));
    randperm(unsorted, keys, lengths, rows);
    return copy_into(out, sorted_rows(rows));
  }
  RandpermParams params{};
  params.source = plan_row_source(plan.stream, plan.n, plan.k, lengths.has_value());
  const int64_t pass_items = plan.sort ? kMostSortedEntries / plan.k * plan.k : kUnitsPerPass;
  params.tasks = plan_tasks(plan.rows, plan.k, pass_items, &params.source);
  params.k = divisor_of(plan.k);
  params.index_bytes = out.element_size();
  params.has_lengths = lengths.has_value();
  params.sort = plan.sort;
  const int64_t shared_bytes =
      plan.sort ? sizeof(SortingRowTile) : tile_bytes(params.tasks, params.source);
  launch("randperm", {out, keys, lengths.value_or(keys)}, params,
         {blocks_for(params.tasks.count), shared_bytes});
}

}  // namespace batchops::gpu
