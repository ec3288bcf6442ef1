// The layout for large batches: each lane is a sample. No width wastes a lane, and the weights
// are read where they lie.
#pragma once

#include "cpu/derivatives/matmul.h"
#include "cpu/derivatives/tile.h"
#include "cpu/derivatives/transpose.h"

namespace batchops::cpu {

template <typename T>
class SampleLanes : public Tile<T> {
  static constexpr int L = kLanes<T>;
  using V = Vec<T>;
  using Tile<T>::plan;

 public:
  using Tile<T>::items;
  using Tile<T>::samples;
  using Tile<T>::slots;
  using Tile<T>::groups;

  static constexpr int64_t kGroupSamples = L;
  static int64_t group_length(int64_t width) { return width * L; }

  SampleLanes(const Plan& plan, const Batch<T>& batch, int64_t groups)
      : Tile<T>(plan, batch, groups, group_length) {}

  void add_rows(const Table& table, const T* rows) {
    for_each_square(table, [&](int64_t group, int64_t column, int height, int width) {
      const int64_t step = table.size();
      const T* corner = rows + group * L * step + column;
      const auto add = [&](int i, V value) {
        const Place place = table[column + i];
        if (place.slot != kNone) store(at(place, group), load<V>(at(place, group)) + value);
      };
      transpose<T>(height, width, [&](int i) { return load_first(corner + i * step, width); }, add);
    });
  }

  void write_rows(const Table& table, T* rows) const {
    for_each_square(table, [&](int64_t group, int64_t column, int height, int width) {
      const int64_t step = table.size();
      T* corner = rows + group * L * step + column;
      const auto read = [&](int i) {
        const Place place = table[column + i];
        return place.slot == kNone ? V{} : load<V>(at(place, group));
      };
      if (step == 1) return store_first(corner, read(0), height);
      transpose<T>(width, height, read,
                   [&](int i, V value) { store_first(corner + i * step, value, width); });
    });
  }

  void product(const Instruction& instruction) {
    const Weights<T> w = this->matrix(instruction);
    Matmul<T> matmul{w.rows, w.columns, w.data, w.row_step, w.column_step, L, L};
    const Pair* pair = items(plan.pairs, instruction).data();
    int64_t group = 0;
    const auto next = [&](int) {
      const int64_t offset = group * w.rows * L;
      const Column<T> column{slots[pair->right] + group * w.columns * L, slots[pair->left] + offset,
                             pair->gain == kNone ? nullptr : slots[pair->gain] + offset};
      if (++group == groups) group = 0, ++pair;
      return column;
    };
    if (instruction.biased > 0) {
      const Weights<T> bias = this->bias(instruction);
      matmul.bias = bias.data;
      matmul.bias_step = bias.row_step;
      multiply(matmul, instruction.biased * groups, next);
      matmul.bias = nullptr;
    }
    multiply(matmul, (instruction.end - instruction.begin - instruction.biased) * groups, next);
  }

  T* at(Place place, int64_t group) const {
    return slots[place.slot] + (group * plan.slot_widths[place.slot] + place.feature) * L;
  }

  static int64_t run_length(int64_t features) { return features * L; }

  // One side of some outer products, with a scalar for each feature.
  Staged<T> stage_scalars(std::span<const Pair> pairs, int Pair::* side, int width,
                          Spare<T>& spare) const {
    // Rows overlap their neighbours' idle lanes, so each needs a vector of room at its end.
    const int64_t step = (std::ssize(pairs) * groups + 1) * L;
    T* const staged = spare.take(width * step);
    for_each_group(pairs, side, [&](const T* from, int64_t sample, int) {
      for (int i = 0; i < width; ++i) store(staged + i * step + sample, load<V>(from + i * L));
    });
    return {staged, step, 1};
  }

  // One side of some outer products, with the features in vectors.
  Staged<T> stage_vectors(std::span<const Pair> pairs, int Pair::* side, int width,
                          Spare<T>& spare) const {
    const int64_t step = std::ssize(pairs) * samples * L;
    T* const staged = spare.take(ceil_div(width, L) * step);
    for_each_group(pairs, side, [&](const T* from, int64_t sample, int count) {
      for (int feature = 0; feature < width; feature += L) {
        T* const to = staged + feature / L * step + sample * L;
        transpose<T>(
            lanes_from<T>(feature, width), count,
            [&](int i) { return load<V>(from + (feature + i) * L); },
            [&](int i, V value) { store(to + i * L, value); });
      }
    });
    return {staged, step, L};
  }

 private:
  template <typename Visit>
  void for_each_square(const Table& table, const Visit& visit) const {
    for (int64_t group = 0; group < groups; ++group) {
      const int height = lanes_from<T>(group * L, samples);
      for (int64_t column = 0; column < std::ssize(table); column += L) {
        visit(group, column, height, lanes_from<T>(column, table.size()));
      }
    }
  }

  // Visits each group with the number of samples before it, and the number in it.
  template <typename Visit>
  void for_each_group(std::span<const Pair> pairs, int Pair::* side, const Visit& visit) const {
    for (int64_t i = 0; i < std::ssize(pairs); ++i) {
      for (int64_t group = 0; group < groups; ++group) {
        visit(at({pairs[i].*side, 0}, group), i * samples + group * L,
              lanes_from<T>(group * L, samples));
      }
    }
  }
};

}  // namespace batchops::cpu
