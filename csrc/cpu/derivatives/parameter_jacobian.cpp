// Writes each sample's outer products instead of summing them. Writing is nearly all of the work,
// and the rows written run along the features, so the features go in the lanes.
#include "cpu/derivatives/feature_lanes.h"
#include "cpu/derivatives/interpreter.h"

namespace batchops::cpu {
namespace {

// One outer product for each sample. The operands are padded to whole vectors.
template <typename T>
struct Outers {
  const T *left, *right;
  T* to;
  int64_t samples, rows, columns;
  int64_t left_step, right_step, sample_step, row_step;
};

template <typename T, bool Adds>
void write_outers(Outers<T> o) {
  constexpr int L = kLanes<T>;
  const int64_t whole = (o.columns - 1) / L * L;
  const int rest = o.columns - whole;
  for (; o.samples > 0; --o.samples) {
    const Vec<T> last = load<Vec<T>>(o.right + whole);
    for (int64_t i = 0; i < o.rows; ++i) {
      T* const row = o.to + i * o.row_step;
      const T scale = o.left[i];
      const auto write = [&](int64_t at, Vec<T> right, int count) {
        store_first(row + at, Adds ? load_first(row + at, count) + scale * right : scale * right,
                    count);
      };
      for (int64_t at = 0; at < whole; at += L) write(at, load<Vec<T>>(o.right + at), L);
      write(whole, last, rest);
    }
    o.left += o.left_step, o.right += o.right_step, o.to += o.sample_step;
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
      std::min({1 + (512 << 10) / sample_bytes, int64_t{24}, ceil_div(batch.samples, workers)});

  parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    Interpreter<T, Layout> interpreter(plan, batch, tile_samples);
    const Layout& tile = interpreter.tile;
    std::vector<Spare<T>> staging(chosen.size());
    std::vector<T*> results(batch.parameters.size());

    const auto outer = [&](const Instruction& instruction) {
      const derivatives::Matrix& m = instruction.matrix;
      const int64_t rows = batch.parameters[m.parameter].rows;
      const int64_t step = batch.parameters[m.parameter].columns;
      T* const to = results[m.parameter] + (instruction.output * rows + m.row) * step + m.column;
      for (const Pair pair : Layout::items(plan.pairs, instruction)) {
        Outers<T> o{tile.slots[pair.left],
                    tile.slots[pair.right],
                    to,
                    tile.samples,
                    instruction.width,
                    instruction.depth,
                    Layout::group_length(instruction.width),
                    Layout::group_length(instruction.depth),
                    outputs * rows * step,
                    step};
        if (step == 1) {
          std::swap(o.left, o.right), std::swap(o.rows, o.columns),
              std::swap(o.left_step, o.right_step);
        }
        once[m.parameter] ? write_outers<T, false>(o) : write_outers<T, true>(o);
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
