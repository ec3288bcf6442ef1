// The layout for a few samples: each lane is a feature. It fills the vectors at batch 1, at the
// price of transposing the weights as it goes.
#pragma once

#include "cpu/derivatives/matmul.h"
#include "cpu/derivatives/tile.h"
#include "cpu/derivatives/transpose.h"

namespace batchops::cpu {

template <typename T>
class FeatureLanes : public Tile<T> {
  static constexpr int L = kLanes<T>;
  using V = Vec<T>;
  using Tile<T>::plan;

 public:
  using Tile<T>::items;
  using Tile<T>::samples;
  using Tile<T>::slots;
  using Tile<T>::workspace;

  static constexpr int64_t kGroupSamples = 1;
  static int64_t group_length(int64_t width) { return (width + L - 1) & -L; }

  FeatureLanes(const Plan& plan, const Batch<T>& batch, int64_t groups)
      : Tile<T>(plan, batch, groups, group_length) {}

  void add_rows(const Table& table, const T* rows) {
    for_each_run(table, [&](int64_t column, int64_t length, T* slot, int64_t step) {
      for (int64_t sample = 0; sample < samples && slot; ++sample) {
        const T* const from = rows + sample * table.size() + column;
        for (int64_t i = 0; i < length; ++i) slot[sample * step + i] += from[i];
      }
    });
  }

  void write_rows(const Table& table, T* rows) const {
    const int64_t count = samples, row_step = table.size();
    for_each_run(table, [&](int64_t column, int64_t length, const T* slot, int64_t step) {
      T* to = rows + column;
      for (int64_t sample = 0; sample < count; ++sample, to += row_step) {
        if (length == 1) {
          *to = slot ? slot[sample * step] : 0;
        } else {
          store_first(to, load_first(slot + sample * step, length), length);
        }
      }
    });
  }

  void product(const Instruction& instruction) {
    const std::span<const Pair> pairs = items(plan.pairs, instruction);
    const Weights<T> w = this->matrix(instruction);
    const Staged<T> sources = stage_scalars(pairs, &Pair::right, w.columns, workspace.left);
    const int64_t count = std::ssize(pairs) * samples;
    const int64_t step = group_length(w.rows), slot_length = samples * step;
    const bool direct = pairs.size() == 1 && pairs[0].gain == kNone;
    T* const results = direct ? slots[pairs[0].left] : workspace.results.take(count * step);
    if (count <= 2 && !instruction.matrix.transposed && w.columns >= L) {
      for (int64_t i = 0; i < count; ++i) {
        multiply_by_dots(w, sources.data + i * sources.sample_step, results + i * step);
      }
    } else {
      multiply_by_panels(w, sources, count, results);
    }

    for (int64_t row = 0; row < w.rows && instruction.biased > 0; row += L) {
      T bias[L];
      pack(this->bias(instruction), row, bias);
      for (int64_t i = 0; i < instruction.biased * samples; ++i) {
        store(results + i * step + row, load<V>(results + i * step + row) + load<V>(bias));
      }
    }
    for (size_t i = 0; i < pairs.size() && !direct; ++i) {
      const T* const from = results + i * slot_length;
      T* const to = slots[pairs[i].left];
      if (pairs[i].gain == kNone) {
        std::copy_n(from, slot_length, to);
        continue;
      }
      const T* const gain = slots[pairs[i].gain];
      for (int64_t j = 0; j < slot_length; j += L)
        store(to + j, load<V>(from + j) * load<V>(gain + j));
    }
  }

  T* at(Place place, int64_t sample) const {
    return slots[place.slot] + sample * group_length(plan.slot_widths[place.slot]) + place.feature;
  }

  static int64_t run_length(int64_t features) { return features; }

  // One side of some pairs, with a scalar for each feature.
  Staged<T> stage_scalars(std::span<const Pair> pairs, int Pair::* side, int width,
                          Spare<T>& spare) const {
    const int64_t step = group_length(width), slot_length = samples * step;
    if (pairs.size() == 1) return {slots[pairs[0].*side], 1, step};
    T* const staged = spare.take(pairs.size() * slot_length);
    for (size_t i = 0; i < pairs.size(); ++i) {
      std::copy_n(slots[pairs[i].*side], slot_length, staged + i * slot_length);
    }
    return {staged, 1, step};
  }

  // One side of some pairs, with the features in vectors.
  Staged<T> stage_vectors(std::span<const Pair> pairs, int Pair::* side, int width,
                          Spare<T>& spare) const {
    const Staged<T> scalars = stage_scalars(pairs, side, width, spare);
    return {scalars.data, L, scalars.sample_step};
  }

 private:
  // Visits each run of up to a vector of columns that lie side by side in a slot, with its address
  // in the first sample (null for none) and the step to the next sample.
  template <typename Visit>
  void for_each_run(const Table& table, const Visit& visit) const {
    for (int64_t column = 0, length; column < std::ssize(table); column += length) {
      const Place first = table[column];
      length = 1;
      if (first.slot == kNone) {
        visit(column, length, nullptr, 0);
        continue;
      }
      const int most = lanes_from<T>(column, table.size());
      while (length < most && table[column + length].slot == first.slot &&
             table[column + length].feature == first.feature + length) {
        ++length;
      }
      visit(column, length, at(first, 0), group_length(plan.slot_widths[first.slot]));
    }
  }

  // For one or two sources, transposing the dot products is cheaper than transposing the weights.
  void multiply_by_dots(Weights<T> w, const T* source, T* result) {
    if (w.column_step != 1) {
      T* const copy = workspace.right.take(w.rows * w.columns);
      for (int64_t i = 0; i < w.rows; ++i) {
        for (int64_t k = 0; k < w.columns; ++k) {
          copy[i * w.columns + k] = w.data[i * w.row_step + k * w.column_step];
        }
      }
      w = {copy, w.rows, w.columns, w.columns, 1};
    }
    for (int64_t row = 0; row < w.rows; row += L) {
      const int height = lanes_from<T>(row, w.rows);
      V dots[L] = {}, sums{};
      for (int64_t k = 0; k < w.columns; k += L) {
        const int width = lanes_from<T>(k, w.columns);
        const V x = load_first(source + k, width);
        const T* const corner = w.data + row * w.row_step + k;
#pragma GCC unroll 16
        for (int i = 0; i < L; ++i) {
          if (i < height) dots[i] += load_first(corner + i * w.row_step, width) * x;
        }
      }
      transpose<T>(L, L, [&](int i) { return dots[i]; }, [&](int, V part) { sums += part; });
      store(result + row, sums);
    }
  }

  void multiply_by_panels(const Weights<T> w, Staged<T> sources, int64_t count, T* results) {
    const bool in_place = w.row_step == 1 && w.rows % L == 0;
    T* const packed = workspace.right.take(in_place ? 0 : kPanelColumns * w.columns * L);
    const int64_t step = group_length(w.rows);
    const Matmul<T> matmul{
        count, w.columns, sources.data, sources.sample_step, 1, in_place ? w.column_step : L, step};
    int64_t next_row = 0;
    multiply(matmul, step / L, [&](int place) {
      const int64_t row = std::exchange(next_row, next_row + L);
      if (in_place) return Column<T>{w.data + row, results + row};
      pack(w, row, packed + place * w.columns * L);
      return Column<T>{packed + place * w.columns * L, results + row};
    });
  }

  // Writes one vector for each column of `w`, holding its rows from `row` on.
  static void pack(const Weights<T> w, int64_t row, T* to) {
    const int height = lanes_from<T>(row, w.rows);
    const T* const from = w.data + row * w.row_step;
    if (w.row_step == 1) {
      for (int64_t k = 0; k < w.columns; ++k) {
        store(to + k * L, load_first(from + k * w.column_step, height));
      }
    } else if (w.column_step == 1 && w.columns > 1) {
      for (int64_t k = 0; k < w.columns; k += L) {
        const int width = lanes_from<T>(k, w.columns);
        transpose<T>(
            height, width, [&](int i) { return load_first(from + i * w.row_step + k, width); },
            [&](int i, V value) { store(to + (k + i) * L, value); });
      }
    } else {
      for (int64_t k = 0; k < w.columns; ++k) {
        store(to + k * L, V{});
        for (int i = 0; i < height; ++i) to[k * L + i] = from[i * w.row_step + k * w.column_step];
      }
    }
  }
};

}  // namespace batchops::cpu
