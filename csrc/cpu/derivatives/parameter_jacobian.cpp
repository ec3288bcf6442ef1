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
  int64_t samples, rows, columns;
  int64_t left_step, right_step, sample_step, row_step;
};

template <bool Adds, typename T, typename Stored>
void write_outers(Outers<T> o, Stored* to) {
  constexpr int L = kLanes<T>;
  const int64_t whole = (o.columns - 1) / L * L;
  const int rest = o.columns - whole;
  // Prefetchers have no time to catch on to a small block, so its successor is fetched instead.
  constexpr int64_t kLookAhead = 2048;
  const bool small = o.rows * o.row_step * sizeof(Stored) < 2 * kLookAhead;
  const int64_t ahead = small ? o.sample_step * sizeof(Stored) : kLookAhead;
  for (; o.samples > 0; --o.samples) {
    const Vec<T> last = load<Vec<T>>(o.right + whole);
    for (int64_t i = 0; i < o.rows; ++i) {
      Stored* const row = to + i * o.row_step;
      const T scale = o.left[i];
      const auto write = [&](int64_t at, Vec<T> right, int count) {
        prefetch(row + at, ahead);
        store_first(row + at, Adds ? load_first(row + at, count) + scale * right : scale * right,
                    count);
      };
      for (int64_t at = 0; at < whole; at += L) write(at, load<Vec<T>>(o.right + at), L);
      write(whole, last, rest);
    }
    o.left += o.left_step, o.right += o.right_step, to += o.sample_step;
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
  // A half type must be rounded only once, so what is added to is summed elsewhere first.
  const auto is_staged = [&](size_t i) {
    return !once[chosen[i]] && !std::holds_alternative<T*>(batch.stores[i].dense);
  };
  int64_t written = 0, sample_bytes = group_bytes<T, Layout>(plan);
  for (size_t i = 0; i < chosen.size(); ++i) {
    written += batch.stores[i].columns;
    if (is_staged(i)) sample_bytes += batch.stores[i].columns * sizeof(T);
  }
  constexpr double kLeastVectors = 8e3;  // that repay the start of a thread
  const int64_t workers = std::clamp<double>(batch.samples / kLeastVectors * written / kLanes<T>, 1,
                                             std::min<int64_t>(batch.samples, thread_count()));
  const int64_t tile_samples =
      std::min({1 + (512 << 10) / sample_bytes, int64_t{24}, ceil_div(batch.samples, workers)});

  parallel_for(workers, 1, [&](int64_t begin, int64_t end) {
    Interpreter<T, Layout> interpreter(plan, batch, tile_samples);
    const Layout& tile = interpreter.tile;
    std::vector<Spare<T>> staging(chosen.size());
    std::vector<Dense<T>> results(batch.parameters.size());

    const auto outer = [&](const Instruction& instruction) {
      const derivatives::Matrix& m = instruction.matrix;
      const int64_t rows = batch.parameters[m.parameter].rows;
      const int64_t step = batch.parameters[m.parameter].columns;
      const int64_t corner = (instruction.output * rows + m.row) * step + m.column;
      for (const Pair pair : items_of(plan.pairs, instruction)) {
        Outers<T> o{tile.slots[pair.left],
                    tile.slots[pair.right],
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
        if (once[m.parameter]) {
          std::visit([&](auto* to) { write_outers<false>(o, to + corner); }, results[m.parameter]);
        } else {
          write_outers<true>(o, std::get<T*>(results[m.parameter]) + corner);
        }
      }
    };
    const auto run_tile = [&](int64_t first, int64_t count) {
      const auto rows = [&](size_t i) {
        return interpreter.dense_rows(batch.stores[i], first, count, staging[i]);
      };
      for (size_t i = 0; i < chosen.size(); ++i) {
        const int64_t length = count * batch.stores[i].columns;
        Dense<T>& result = results[chosen[i]] = is_staged(i) ? staging[i].take(length) : rows(i);
        if (!once[chosen[i]]) std::fill_n(std::get<T*>(result), length, T(0));
      }
      interpreter.run(first, count, outer);
      for (size_t i = 0; i < chosen.size(); ++i) {
        if (!is_staged(i)) continue;
        const auto round = [&]<typename Stored>(Stored* to) {
          const int64_t length = count * batch.stores[i].columns;
          if constexpr (HalfType<Stored>) convert(std::get<T*>(results[chosen[i]]), to, length);
        };
        std::visit(round, rows(i));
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
