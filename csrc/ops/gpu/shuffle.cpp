#include <utility>

#include "ops/gpu/moves.h"
#include "ops/gpu/tasks.h"

namespace batchops::gpu {
namespace {

// Jobs share scratch up to this size; a larger one goes alone.
constexpr int64_t kMostSharedStagingBytes = 64 << 20;

// Jobs that can run at once.
class Batch {
 public:
  bool has_room_for(const Job& job) const {
    const Strided written = describe(job.dst, "dst");
    const auto collides = [&](const Job& other) {
      return may_overlap(written, describe(other.dst, "dst"));
    };
    return platform_of(job.dst) == Platform::kCuda && jobs_.size() < kMovesPerLaunch &&
           unit_bytes_of(job) == unit_bytes_of(jobs_[0]) &&
           loops_ + loop_count_of(job.plan) <= kLoopsPerLaunch &&
           staged_bytes_ + staged_bytes_of(job.plan) <= kMostSharedStagingBytes &&
           std::ranges::none_of(jobs_, collides);
  }

  void add(const Job& job) {
    jobs_.push_back(job);
    loops_ += loop_count_of(job.plan);
    staged_bytes_ += staged_bytes_of(job.plan);
  }

  int64_t staged_bytes() const { return staged_bytes_; }

  void queue(cpu::WriteQueue& writes, const std::optional<Tensor>& stage, const Tensor& keys) && {
    const int64_t unit_bytes = unit_bytes_of(jobs_[0]);
    stage_long_rows(writes, jobs_, stage, unit_bytes);
    ShuffleParams params{};
    LoopWriter loops(params.loops);
    MoveBuffers buffers;
    Grid grid{0};
    for (size_t i = 0; i < jobs_.size(); ++i) {
      const Job& job = jobs_[i];
      RowSource& source = params.sources[i] =
          plan_row_source(job.stream, job.plan.n, job.plan.k, false);
      source.is_named = job.name_hash.has_value();
      source.name_hash = job.name_hash.value_or(0);
      Move& move = params.moves[i] = plan_move(job.plan, unit_bytes, &source, loops);
      buffers.add(job, move, keys);
      params.block_ends[i] = grid.blocks += blocks_for(move.tasks.count);
      grid.shared_bytes = std::max(grid.shared_bytes, tile_bytes(move.tasks, source));
    }
    queue_launch(writes, "shuffle_" + std::to_string(unit_bytes), buffers.list({keys}), params,
                 grid);
  }

 private:
  std::vector<Job> jobs_;
  int64_t loops_ = 0, staged_bytes_ = 0;
};

}  // namespace

void queue_shuffles(cpu::WriteQueue& writes, std::span<const Job> jobs, const Tensor& keys) {
  std::vector<Batch> batches;
  int64_t staged_bytes = 0;
  for (const Job& job : jobs) {
    if (job.plan.is_empty) continue;
    if (batches.empty() || !batches.back().has_room_for(job)) batches.emplace_back();
    batches.back().add(job);
    staged_bytes = std::max(staged_bytes, batches.back().staged_bytes());
  }
  const std::optional<Tensor> stage = allocate_stage(staged_bytes, jobs);
  for (Batch& batch : batches) std::move(batch).queue(writes, stage, keys);
}

}  // namespace batchops::gpu
