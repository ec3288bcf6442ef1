// Chooses a layout, a tile size and a thread count for a plan, and runs it.
#include "cpu/derivatives/feature_lanes.h"
#include "cpu/derivatives/gradient_sums.h"
#include "cpu/derivatives/interpreter.h"
#include "cpu/derivatives/sample_lanes.h"

namespace batchops::cpu {
namespace {

constexpr int64_t kSmallTileBytes = 16 << 10;   // well inside a first-level cache
constexpr int64_t kLargeTileBytes = 512 << 10;  // inside most second-level caches
constexpr int64_t kLargestTileBytes = 32 << 20;

// Estimates in vector multiply-adds.
struct Work {
  double sample_lanes = 0, feature_lanes = 0;
  int64_t weights = 0;        // that products read
  int64_t weight_uses = 0;    // the same, counted once for each pair
  int64_t gradient_sums = 0;  // that each worker keeps
};

template <typename T>
Work estimate_work(const Plan& plan, int64_t samples) {
  constexpr int L = kLanes<T>;
  Work work;
  int64_t one_sample = 0;
  for (const Instruction& each : plan.instructions) {
    one_sample += ceil_div(each.width, L) * cost_per_feature(each) + 4 * (each.end - each.begin);
    const int64_t area = int64_t{each.width} * each.depth;
    if (each.op == Op::kOuter) work.gradient_sums += area;
    if (each.op != Op::kProduct) continue;
    work.weights += area;
    work.weight_uses += area * (each.end - each.begin);
  }
  for (const Table& table : plan.loads) one_sample += 4 * table.size();
  for (const Table& table : plan.stores) one_sample += 4 * table.size();
  work.sample_lanes = double(ceil_div(samples, L)) * cost_per_sample(plan);
  work.feature_lanes = double(samples) * one_sample + 4 * work.weights / L;
  return work;
}

// A product runs best on a full panel of columns, which may come from groups or from pairs.
int64_t sample_lane_groups(int64_t group_bytes, const Work& work) {
  int64_t groups = kPanelColumns;
  while (2 * groups * group_bytes <= kSmallTileBytes && groups < 16) groups *= 2;
  while (groups > 1 && groups * group_bytes > kLargeTileBytes &&
         groups / 2 * work.weight_uses >= 2 * kPanelColumns * work.weights) {
    groups /= 2;
  }
  return groups;
}

template <typename T, typename Layout>
void run_in_layout(const Plan& plan, const Batch<T>& batch, std::span<T* const> gradients,
                   int64_t tile_groups, double work, int64_t gradient_sums) {
  const int64_t groups = ceil_div(batch.samples, Layout::kGroupSamples);
  // Each worker's gradient sums are cleared and added up, so more workers are not always faster.
  const int64_t workers = worker_count(work / (1 + gradient_sums / 25e3), groups);
  tile_groups = std::min(tile_groups, ceil_div(groups, workers));
  std::vector<GradientSums<T>> sums(workers);
  parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    Interpreter<T, Layout> interpreter(plan, batch, tile_groups);
    for (int64_t worker = begin; worker < end; ++worker) {
      GradientSums<T> own;  // not in `sums` yet, where neighbours would share its cache lines
      own.start(plan);
      const auto outer = [&](const Instruction& instruction) {
        own.add_next(interpreter.tile, Layout::items(plan.pairs, instruction));
      };
      for_each_tile<Layout>(batch.samples, tile_groups, worker, workers,
                            [&](int64_t first, int64_t count) {
                              interpreter.run(first, count, outer);
                              own.finish_tile();
                            });
      sums[worker] = std::move(own);
    }
  });
  for (GradientSums<T>& each : sums) each.add_to(gradients, batch.parameters);
}

}  // namespace

template <typename T>
void run_plan(const Plan& plan, const Batch<T>& batch, std::span<T* const> gradients) {
  if (batch.samples == 0) return;
  const Work work = estimate_work<T>(plan, batch.samples);
  const int64_t bytes = group_bytes<T, SampleLanes<T>>(plan);
  const bool few = batch.samples < 2 * kLanes<T> && work.feature_lanes < work.sample_lanes;
  if (few || bytes > kLargestTileBytes) {
    const int64_t groups = 1 + 4 * kLargeTileBytes / group_bytes<T, FeatureLanes<T>>(plan);
    run_in_layout<T, FeatureLanes<T>>(plan, batch, gradients, groups, work.feature_lanes,
                                      work.gradient_sums);
  } else {
    run_in_layout<T, SampleLanes<T>>(plan, batch, gradients, sample_lane_groups(bytes, work),
                                     work.sample_lanes, work.gradient_sums);
  }
}

template void run_plan(const Plan&, const Batch<float>&, std::span<float* const>);
template void run_plan(const Plan&, const Batch<double>&, std::span<double* const>);

}  // namespace batchops::cpu
