#include "cpu/derivatives/feature_lanes.h"
#include "cpu/derivatives/gradient_sums.h"
#include "cpu/derivatives/interpreter.h"
#include "cpu/derivatives/sample_lanes.h"
#include "cpu/derivatives/strategy.h"

namespace batchops::cpu {
namespace {

template <typename T, typename Layout>
void run_in_layout(const Plan& plan, const Batch<T>& batch, std::span<T* const> gradients,
                   bool adds, const Strategy& strategy) {
  const std::vector<bool> flipped = flipped_gradients<T>(plan, gradients.size());
  std::vector<GradientSums<T>> sums(gradients.empty() ? 0 : strategy.workers);
  parallel_for(strategy.workers, 1, [&](int64_t begin, int64_t end) {
    Interpreter<T, Layout> interpreter(plan, batch, strategy.tile_groups);
    interpreter.tile.shares = strategy.shares;
    for (int64_t worker = begin; worker < end; ++worker) {
      // Not in `sums` yet, where neighbours would share its cache lines.
      GradientSums<T> own(batch, gradients, flipped, worker == 0, adds);
      const auto outer = [&](const Instruction& each) { own.add(interpreter.tile, each); };
      for_each_tile<Layout>(batch.samples, strategy.tile_groups, worker, strategy.workers,
                            [&](int64_t first, int64_t count) {
                              interpreter.run(first, count, outer);
                              own.finish_tile();
                            });
      if (sums.empty()) continue;
      own.finish_tiles();
      sums[worker] = std::move(own);
    }
  });
  if (!sums.empty()) sums[0].collect(std::span(sums).subspan(1));
}

template <typename T>
void run_tiles(const Plan& plan, const Batch<T>& batch, std::span<T* const> gradients = {},
               bool adds = false) {
  const Strategy strategy = choose_strategy(plan, batch);
  if (strategy.feature_lanes) {
    run_in_layout<T, FeatureLanes<T>>(plan, batch, gradients, adds, strategy);
  } else {
    run_in_layout<T, SampleLanes<T>>(plan, batch, gradients, adds, strategy);
  }
}

}  // namespace

template <typename T>
void run_plan(const Plan& plan, Batch<T> batch, std::vector<T*> gradients) {
  if (batch.samples == 0) {
    for (size_t i = 0; i < gradients.size(); ++i) {
      const Weights<T>& w = batch.parameters[i];
      if (gradients[i]) std::fill_n(gradients[i], w.rows * w.columns, T(0));
    }
    return;
  }
  if (plan.derived.empty()) return run_tiles<T>(plan, batch, gradients);
  int64_t length = 0;
  for (const auto [rows, columns] : plan.derived) length += int64_t{rows} * columns;
  const Recycled<T> memory(plan.epilogue ? 2 * length : length);
  Batch<T> prologue{1, {}, {}, batch.parameters}, epilogue = prologue;
  const size_t real_gradients = gradients.size();
  T* next = memory.data();
  for (const auto [rows, columns] : plan.derived) {
    const int64_t size = int64_t{rows} * columns;
    prologue.stores.push_back({size, next});
    batch.parameters.push_back({next, rows, columns, columns, 1});
    if (plan.epilogue) {
      epilogue.loads.push_back({size, next + length});
      gradients.push_back(next + length);
    }
    next += size;
  }
  run_tiles(*plan.prologue, prologue);
  run_tiles<T>(plan, batch, gradients);
  if (plan.epilogue)
    run_tiles<T>(*plan.epilogue, epilogue, {gradients.data(), real_gradients}, true);
}

template void run_plan(const Plan&, Batch<float>, std::vector<float*>);
template void run_plan(const Plan&, Batch<double>, std::vector<double*>);

}  // namespace batchops::cpu
