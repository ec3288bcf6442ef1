// The layout for a few samples or wide layers: each lane is a feature. It fills the vectors at
// batch 1, and a tile can be as small as one sample.
#pragma once

#include "cpu/derivatives/feature_products.h"
#include "cpu/derivatives/half_vectors.h"
#include "cpu/derivatives/matmul.h"
#include "cpu/derivatives/tile.h"
#include "cpu/derivatives/transpose.h"

namespace batchops::cpu {

template <typename T>
class FeatureLanes : public Tile<T> {
  static constexpr int L = kLanes<T>;
  using V = Vec<T>;

 public:
  using Tile<T>::plan;
  using Tile<T>::samples;
  using Tile<T>::slots;
  using Tile<T>::workspace;

  static constexpr int64_t kGroupSamples = 1;
  static int64_t group_length(int64_t width) { return (width + L - 1) & -L; }

  FeatureLanes(const Plan& plan, const Batch<T>& batch, int64_t groups)
      : Tile<T>(plan, batch, groups, group_length) {}

  template <typename Stored>
  void add_rows(size_t index, const Stored* rows) {
    const auto add = [](T* slot, V value, int count) {
      store_first(slot, load_first(slot, count) + value, count);
    };
    for_each_part(
        plan.loads[index], plan.load_parts[index], rows,
        [](const Stored* row, T* slot) { *slot += load_one(row); }, [](const Stored*) {},
        [&](const Stored* row, T* slot, int count) { add(slot, load_first(row, count), count); },
        [&](const Stored* corner, int64_t step, int height, int width, const auto& slot) {
          transpose<T>(
              height, width, [&](int i) { return load_first(corner + i * step, width); },
              [&](int i, V value) { add(slot(i), value, height); });
        });
  }

  template <typename Stored>
  void write_rows(size_t index, Stored* rows) const {
    for_each_part(
        plan.stores[index], plan.store_parts[index], rows,
        [](Stored* row, const T* slot) { store_one(row, *slot); }, [](Stored* row) { *row = {}; },
        [](Stored* row, const T* slot, int count) {
          store_first(row, load_first(slot, count), count);
        },
        [](Stored* corner, int64_t step, int height, int width, const auto& slot) {
          transpose<T>(
              width, height, [&](int i) { return load_first(slot(i), height); },
              [&](int i, V value) { store_first(corner + i * step, value, width); });
        });
  }

  void product(const Instruction& instruction) {
    const std::span<const Pair> pairs = items_of(plan.pairs, instruction);
    if (instruction.matrix.output != kNone) return multiply_by_own_matrices(instruction);
    const Weights<T> w = this->matrix(instruction);
    if (w.columns == 1) return scale_column(instruction, w);
    const Staged<T> sources = stage_scalars(pairs, &Pair::right, w.columns, workspace.left);
    const int64_t count = std::ssize(pairs) * samples, step = group_length(w.rows);
    T* const results =
        pairs.size() == 1 ? slots[pairs[0].left] : workspace.results.take(count * step);
    const FeatureProduct<T> product{
        w, instruction.matrix.transposed, count, sources.data, sources.sample_step, results, step};
    this->share(w.rows, kPanelColumns * L, double(count + 4) * w.columns / L,
                [&](int64_t begin, int64_t end) {
                  multiply_features(product, begin, end);
                  finish_product(instruction, results, begin, end);
                });
  }

  void dots(const Instruction& instruction) {
    const DotOperands<T>& operands = this->dot_operands(instruction);
    const int64_t from = group_length(instruction.depth), to = group_length(instruction.width);
    for (int64_t sample = 0; sample < samples; ++sample) {
      dot_features<T>(operands.rows, operands.sources, operands.results, instruction.depth,
                      sample * from, sample * to);
    }
  }

  T* at(Place place, int64_t sample) const {
    return slots[place.slot] + sample * group_length(plan.slot_widths[place.slot]) + place.feature;
  }

  static int64_t run_length(int64_t features) { return features; }

  // One side of some pairs, with a scalar for each feature.
  Staged<T> stage_scalars(std::span<const Pair> pairs, int Pair::* side, int width,
                          Spare<T>& spare) const {
    const int64_t length = group_length(width);
    if (pairs.size() == 1 && (samples <= 8 || length % (16 * L) != 0)) {
      return {slots[pairs[0].*side], 1, length};
    }
    const int64_t step = length | L;  // an odd number of vectors spreads over the cache's sets
    T* const staged = spare.take(pairs.size() * samples * step);
    T* to = staged;
    for (const Pair& pair : pairs) {
      const T* from = slots[pair.*side];
      for (int64_t left = samples; left > 0; --left, from += length, to += step) {
        for (int64_t i = 0; i < length; i += L) store(to + i, load<V>(from + i));
      }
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
  // Adds the bias and applies the gains, as rows [begin, end) of the results move to their slots.
  void finish_product(const Instruction& instruction, const T* results, int64_t begin,
                      int64_t end) const {
    const int64_t step = group_length(instruction.width), count = samples;
    const std::span<const Pair> pairs = items_of(plan.pairs, instruction);
    for (int i = 0; i < std::ssize(pairs); ++i, results += count * step) {
      T* const to = slots[pairs[i].left];
      if (i < instruction.biased) {
        const Weights<T> bias = this->bias(instruction);
        for (int64_t row = begin; row < end; row += L) {
          const V part = column_vector(bias, row);
          for (int64_t at = row; at < count * step; at += step) {
            store(to + at, load<V>(results + at) + part);
          }
        }
      } else if (pairs[i].gain != kNone || to != results) {
        const T* const gain = pairs[i].gain == kNone ? nullptr : slots[pairs[i].gain];
        for (int64_t first = 0; first < count * step; first += step) {
          for (int64_t at = first + begin; at < first + end; at += L) {
            store(to + at, load<V>(results + at) * (gain ? load<V>(gain + at) : splat(T(1))));
          }
        }
      }
    }
  }

  void multiply_by_own_matrices(const Instruction& instruction) {
    const derivatives::Matrix& m = instruction.matrix;
    const Weights<T>& shape = this->batch.parameters[m.parameter];
    const int64_t sample_step = this->batch.own_matrices[m.parameter].columns;
    const Weights<T> w{nullptr, instruction.width, instruction.depth,
                       m.transposed ? 1 : shape.columns, m.transposed ? shape.columns : 1};
    const int64_t corner =
        m.output * shape.rows * shape.columns + m.row * w.row_step + m.column * w.column_step;
    const int64_t step = group_length(w.rows), length = samples * step;
    for (const Pair& pair : items_of(plan.pairs, instruction)) {
      T* const to = slots[pair.left];
      const FeatureProduct<T> product{
          w, m.transposed, samples, slots[pair.right], group_length(w.columns), to, step};
      std::visit(
          [&](const auto* matrices) { multiply_each(product, matrices + corner, sample_step); },
          this->own_matrices[m.parameter]);
      for (int64_t i = 0; i < length && pair.gain != kNone; ++i) to[i] *= slots[pair.gain][i];
    }
  }

  static V column_vector(const Weights<T>& w, int64_t row) {
    const int height = lanes_from<T>(row, w.rows);
    return w.row_step == 1 ? load_first(w.data + row, height)
                           : load_strided(w.data + row * w.row_step, w.row_step, height);
  }

  // A product of depth one, as each first tangent is.
  void scale_column(const Instruction& instruction, const Weights<T> w) {
    const int64_t step = group_length(w.rows), count = samples;
    const std::span<const Pair> pairs = items_of(plan.pairs, instruction);
    T* const column = workspace.left.take(2 * step);
    for (int64_t row = 0; row < w.rows; row += L) {
      store(column + row, column_vector(w, row));
      if (instruction.biased)
        store(column + step + row, column_vector(this->bias(instruction), row));
    }
    for (int i = 0; i < std::ssize(pairs); ++i) {
      const bool biased = i < instruction.biased;
      const T* const source = slots[pairs[i].right];
      const T* const gain = pairs[i].gain == kNone ? nullptr : slots[pairs[i].gain];
      T* const to = slots[pairs[i].left];
      for (int64_t sample = 0, at = 0; sample < count; ++sample) {
        const T scale = source[sample * L];
        for (int64_t row = 0; row < step; row += L, at += L) {
          V value = scale * load<V>(column + row);
          if (biased) value += load<V>(column + step + row);
          store(to + at, gain ? value * load<V>(gain + at) : value);
        }
      }
    }
  }

  // Visits each sample's columns: alone, with or without a slot, in runs of up to a vector, or in
  // squares to transpose.
  template <typename Row, typename Single, typename Absent, typename Run, typename Square>
  void for_each_part(const Table& table, std::span<const TablePart> parts, Row* rows,
                     const Single& single, const Absent& absent, const Run& run,
                     const Square& square) const {
    for (int64_t sample = 0; sample < samples; ++sample, rows += table.size()) {
      for (const auto [column, step, width, height] : parts) {
        Row* const corner = rows + column;
        const Place* const places = &table[column];
        if (height == 1) {
          for (int j = 0; j < width; ++j) {
            places[j].slot == kNone ? absent(corner + j)
                                    : single(corner + j, at(places[j], sample));
          }
        } else if (step == 1) {
          T* const slot = at(*places, sample);
          for (int i = 0; i < height; i += L) run(corner + i, slot + i, lanes_from<T>(i, height));
        } else if (std::min(width, L) * std::min(height, L) <= 2 * L) {
          for (int j = 0; j < width; ++j) {
            T* const slot = at(places[j], sample);
            for (int i = 0; i < height; ++i) single(corner + i * step + j, slot + i);
          }
        } else {
          constexpr int kStrip = 512;  // long enough for prefetchers to follow the rows
          for (int first = 0; first < width; first += kStrip) {
            const int count = std::min(kStrip, width - first);
            T* starts[kStrip];
            for (int j = 0; j < count; ++j) starts[j] = at(places[first + j], sample);
            for (int i = 0; i < height; i += L) {
              for (int j = 0; j < count; j += L) {
                square(corner + i * step + first + j, step, lanes_from<T>(i, height),
                       lanes_from<T>(j, count), [&](int k) { return starts[j + k] + i; });
              }
            }
          }
        }
      }
    }
  }
};

}  // namespace batchops::cpu
