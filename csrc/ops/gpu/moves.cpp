#include "ops/gpu/moves.h"

#include <utility>

#include "ops/gpu/tasks.h"
#include "plan/rounding.h"

namespace batchops::gpu {
namespace {

constexpr int64_t kWidestUnit = 16;

int64_t distance(const void* from, const void* to) {
  return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
}

// The plan with one side replaced by scratch, where everything lies end to end.
PermutePlan with_packed(PermutePlan plan, int64_t Axis::* side) {
  const int64_t line_bytes = plan.n * plan.cell.bytes();
  plan.cell.pieces.*side = plan.cell.piece_bytes;
  plan.entries = plan.entries.with_packed(side, plan.cell.bytes());
  plan.repeats = plan.repeats.with_packed(side, line_bytes);
  plan.groups = plan.groups.with_packed(side, plan.repeats.size() * line_bytes);
  plan.in_place = false;
  return plan;
}

}  // namespace

int64_t unit_bytes_of(const Job& job) {
  const PermutePlan& plan = job.plan;
  int64_t bits = kWidestUnit | plan.cell.piece_bytes | plan.cell.pieces.dst | plan.cell.pieces.src;
  bits |= distance(describe(job.dst, "dst").buffer, plan.dst) |
          distance(describe(job.src, "src").buffer, plan.src);
  for (const Nest* nest : {&plan.groups, &plan.repeats, &plan.entries}) {
    for (const Axis& axis : nest->innermost_first()) bits |= axis.dst | axis.src;
  }
  return bits & -bits;
}

int64_t loop_count_of(const PermutePlan& plan) {
  return plan.groups.depth() + plan.entries.depth() + plan.repeats.depth() + 2;
}

Move plan_move(const PermutePlan& plan, int64_t unit_bytes, const RowSource* source,
               LoopWriter& loops) {
  Nest units = plan.repeats;
  units.append(plan.cell.pieces);
  units.append({plan.cell.piece_bytes / unit_bytes, unit_bytes, unit_bytes});
  int64_t slab_units = plan.cell.bytes() / unit_bytes, pass_items = kUnitsPerPass;
  if (plan.in_place) {
    slab_units = std::min(slab_units, kUnitsPerPass / plan.k);
    pass_items -= pass_items % (plan.k * slab_units);
  }
  const int64_t slabs = ceil_div(units.size(), slab_units);

  Move move{};
  move.tasks = plan_tasks(plan.groups.size(), slabs * plan.k * slab_units, pass_items, source);
  move.slab_units = divisor_of(slab_units);
  move.k = divisor_of(plan.k);
  move.slabs = divisor_of(slabs);
  move.units = units.size();
  move.groups = loops.add(plan.groups);
  move.entries = loops.add(plan.entries);
  move.unit_loops = loops.add(units);
  move.in_place = plan.in_place;
  return move;
}

int64_t staged_bytes_of(const PermutePlan& plan) {
  if (!needs_staging(plan)) return 0;
  return round_up(plan.groups.size() * plan.repeats.size() * plan.n * plan.cell.bytes(),
                  kWidestUnit);
}

std::optional<Tensor> allocate_stage(int64_t bytes, std::span<const Job> jobs) {
  if (bytes == 0) return std::nullopt;
  return allocate({&bytes, 1}, aoti_torch_dtype_uint8(), device_of(jobs[0].dst));
}

void stage_long_rows(cpu::WriteQueue& writes, std::span<Job> jobs,
                     const std::optional<Tensor>& stage, int64_t unit_bytes) {
  if (std::ranges::none_of(jobs, needs_staging, &Job::plan)) return;
  const Tensor& scratch = stage.value();
  char* unused = static_cast<char*>(scratch.data_ptr());

  StageParams params{};
  LoopWriter loops(params.loops);
  MoveBuffers buffers;
  int64_t count = 0, blocks = 0;
  for (Job& job : jobs) {
    if (!needs_staging(job.plan)) continue;
    char* const place = std::exchange(unused, unused + staged_bytes_of(job.plan));
    Job copy{scratch, job.src, with_packed(job.plan, &Axis::dst)};
    copy.plan.dst = place;
    Move& move = params.moves[count] = plan_move(copy.plan, unit_bytes, nullptr, loops);
    buffers.add(copy, move, scratch);
    params.block_ends[count++] = blocks += blocks_for(move.tasks.count);

    job.src = scratch;
    job.plan = with_packed(job.plan, &Axis::src);
    job.plan.src = place;
  }
  queue_launch(writes, "permute_stage_" + std::to_string(unit_bytes), buffers.list(), params,
               {blocks});
}

void MoveBuffers::add(const Job& job, Move& move, const Tensor& filler) {
  tensors_.insert(tensors_.end(), {job.dst, job.plan.in_place ? filler : job.src});
  move.dst = distance(tensors_[0].data_ptr(), job.plan.dst);
  move.src = distance(tensors_[1].data_ptr(), job.plan.src);
}

std::vector<Tensor> MoveBuffers::list(const std::vector<Tensor>& fixed) const {
  std::vector<Tensor> all = tensors_;
  all.insert(all.begin() + 2, fixed.begin(), fixed.end());
  return all;
}

}  // namespace batchops::gpu
