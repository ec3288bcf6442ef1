// Writes each sample's outer products instead of summing them. Writing is nearly all of the work,
// and the rows written run along the features, so the features go in the lanes.
#include "cpu/derivatives/feature_lanes.h"
#include "cpu/derivatives/interpreter.h"

namespace batchops::cpu {
namespace {

// to[i] (+)= scale * from[i]. `from` is padded to whole vectors.
template <typename T>
BATCHOPS_INLINE void write_scaled(T* to, T scale, const T* from, int64_t length, bool add) {
  for (int64_t i = 0; i < length; i += kLanes<T>) {
    const int count = lanes_from<T>(i, length);
    const Vec<T> value = scale * load<Vec<T>>(from + i);
    store_first(to + i, add ? load_first(to + i, count) + value : value, count);
  }
}

// Flags the parameters for which each output has exactly one outer product, and that covers it
// all. The results of the others must be cleared and added to.
template <typename T>
std::vector<bool> written_once(const Plan& plan, const std::vector<Weights<T>>& parameters,
                               int64_t outputs) {
  std::vector<int> covers(parameters.size() * outputs);
  for (const Instruction& each : plan.instructions) {
    if (each.op != Op::kOuter) continue;
    const Weights<T>& w = parameters[each.matrix.parameter];
    const bool whole = each.width == w.rows && each.depth == w.columns;
    covers[each.matrix.parameter * outputs + each.output] += whole ? each.end - each.begin : 2;
  }
  std::vector<bool> once;
  for (size_t i = 0; i < parameters.size(); ++i) {
    once.push_back(std::count(&covers[i * outputs], &covers[i * outputs] + outputs, 1) == outputs);
  }
  return once;
}

}  // namespace

template <typename T>
void run_parameter_jacobian(const Plan& plan, const Batch<T>& batch, Ints chosen, int64_t outputs) {
  using Layout = FeatureLanes<T>;
  if (batch.samples == 0 || outputs == 0) return;
  const std::vector<bool> once = written_once(plan, batch.parameters, outputs);
  int64_t written = 0, sample_bytes = group_bytes<T, Layout>(plan);
  for (const Rows<T>& rows : batch.stores) {
    written += rows.columns;
    if (rows.copy) sample_bytes += rows.columns * sizeof(T);
  }
  const int64_t workers = worker_count(8.0 * batch.samples * written / kLanes<T>, batch.samples);
  const int64_t tile_samples =
      std::min({1 + (1 << 20) / sample_bytes, int64_t{24}, ceil_div(batch.samples, workers)});

  parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    Interpreter<T, Layout> interpreter(plan, batch, tile_samples);
    const Layout& tile = interpreter.tile;
    std::vector<Spare<T>> staging(chosen.size());
    std::vector<T*> results(batch.parameters.size());

    const auto outer = [&](const Instruction& instruction) {
      const derivatives::Matrix& m = instruction.matrix;
      const int64_t rows = batch.parameters[m.parameter].rows;
      const int64_t step = batch.parameters[m.parameter].columns;
      const int64_t width = instruction.width, depth = instruction.depth;
      const bool add = !once[m.parameter];
      for (int64_t sample = 0; sample < tile.samples; ++sample) {
        const int64_t row = (sample * outputs + instruction.output) * rows + m.row;
        T* const to = results[m.parameter] + row * step + m.column;
        for (const Pair pair : Layout::items(plan.pairs, instruction)) {
          const T *left = tile.at({pair.left, 0}, sample),
                  *right = tile.at({pair.right, 0}, sample);
          if (step == 1) {
            write_scaled(to, *right, left, width, add);
          } else {
            for (int64_t i = 0; i < width; ++i)
              write_scaled(to + i * step, left[i], right, depth, add);
          }
        }
      }
    };
    const auto run_tile = [&](int64_t first, int64_t count) {
      for (size_t i = 0; i < chosen.size(); ++i) {
        results[chosen[i]] = interpreter.dense_rows(batch.stores[i], first, count, staging[i]);
        if (!once[chosen[i]])
          std::fill_n(results[chosen[i]], count * batch.stores[i].columns, T(0));
      }
      interpreter.run(first, count, outer);
      for (size_t i = 0; i < chosen.size(); ++i) {
        if (batch.stores[i].copy) batch.stores[i].copy(first, count, results[chosen[i]]);
      }
    };
    for (int64_t worker = begin; worker < end; ++worker) {
      for_each_tile<Layout>(batch.samples, tile_samples, worker, workers, run_tile);
    }
  });
}

template void run_parameter_jacobian(const Plan&, const Batch<float>&, Ints, int64_t);
template void run_parameter_jacobian(const Plan&, const Batch<double>&, Ints, int64_t);

}  // namespace batchops::cpu
