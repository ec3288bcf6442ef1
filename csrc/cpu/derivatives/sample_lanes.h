// The layout for large batches: each lane is a sample. No width wastes a lane, and the weights
// are read where they lie.
#pragma once

#include "cpu/derivatives/dots.h"
#include "cpu/derivatives/half_vectors.h"
#include "cpu/derivatives/matmul.h"
#include "cpu/derivatives/tile.h"
#include "cpu/derivatives/transpose.h"

namespace batchops::cpu {

// Lane patterns that transpose rows of two columns, which a square would make needlessly slow.
template <int First>
constexpr int every_other(int lane) {
  return First + 2 * lane;
}

template <int First, int Lanes>
constexpr int interleaved(int lane) {
  return First + lane / 2 + lane % 2 * Lanes;
}

template <typename T>
class SampleLanes : public Tile<T> {
  static constexpr int L = kLanes<T>;
  using V = Vec<T>;

 public:
  using Tile<T>::plan;
  using Tile<T>::samples;
  using Tile<T>::slots;
  using Tile<T>::groups;

  static constexpr int64_t kGroupSamples = L;
  static int64_t group_length(int64_t width) { return width * L; }

  SampleLanes(const Plan& plan, const Batch<T>& batch, int64_t groups)
      : Tile<T>(plan, batch, groups, group_length) {}

  template <typename Stored>
  void add_rows(size_t index, const Stored* rows) {
    const Table& table = plan.loads[index];
    const int64_t step = table.size();
    for_each_square(table, rows, [&](int64_t group, int64_t column, int height, int width) {
      const Stored* const corner = rows + group * L * step + column;
      const auto add = [&](int i, V value) {
        const Place place = table[column + i];
        if (place.slot != kNone) store(at(place, group), load<V>(at(place, group)) + value);
      };
      if (height < L || step > 2) {
        const auto read = [&](int i) { return load_first(corner + i * step, width); };
        transpose<T>(height, width, read, add);
      } else if (step == 1) {
        add(0, load_first(corner, L));
      } else {
        add(0, pick_lanes<every_other<0>>(load_first(corner, L), load_first(corner + L, L)));
        add(1, pick_lanes<every_other<1>>(load_first(corner, L), load_first(corner + L, L)));
      }
    });
  }

  template <typename Stored>
  void write_rows(size_t index, Stored* rows) const {
    const Table& table = plan.stores[index];
    const int64_t step = table.size();
    for_each_square(table, rows, [&](int64_t group, int64_t column, int height, int width) {
      Stored* const corner = rows + group * L * step + column;
      const auto read = [&](int i) {
        const Place place = table[column + i];
        return place.slot == kNone ? V{} : load<V>(at(place, group));
      };
      if (height < L || step > 2) {
        const auto write = [&](int i, V value) { store_first(corner + i * step, value, width); };
        transpose<T>(width, height, read, write);
      } else if (step == 1) {
        store_first(corner, read(0), L);
      } else {
        store_first(corner, pick_lanes<interleaved<0, L>>(read(0), read(1)), L);
        store_first(corner + L, pick_lanes<interleaved<L / 2, L>>(read(0), read(1)), L);
      }
    });
  }

  void product(const Instruction& instruction) {
    const Weights<T> w = this->matrix(instruction);
    Matmul<T> matmul{w.rows, w.columns, w.data, w.row_step, w.column_step, L, L};
    const Pair* pair = items_of(plan.pairs, instruction).data();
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

  // Each lane has dot products of its own, so nothing is summed across the lanes.
  void dots(const Instruction& instruction) {
    const DotOperands<T>& operands = this->dot_operands(instruction);
    const int width = instruction.width;
    const int64_t length = group_length(instruction.depth);
    for (int64_t group = 0; group < groups; ++group) {
      for (int top = 0; top < width; top += kDotRows) {
        const T* rows[kDotRows];
        for (int i = 0; i < kDotRows; ++i) rows[i] = operands.rows[std::min(top + i, width - 1)];
        for_each_dot_block<T>(operands.sources.size(), [&](auto block, int64_t first) {
          const T* const* const sources = &operands.sources[first];
          for (int64_t at = group * length; at < (group + 1) * length; at += L) {
            block.add([&](int i) { return load<V>(rows[i] + at); },
                      [&](int j) { return load<V>(sources[j] + at); });
          }
          BATCHOPS_UNROLLED for (int j = 0; j < decltype(block)::kColumns; ++j) {
            T* const to = operands.results[first + j] + (group * width + top) * L;
            BATCHOPS_UNROLLED for (int i = 0; i < kDotRows; ++i) {
              if (top + i < width) store(to + i * L, block.sums[i][j]);
            }
          }
        });
      }
    }
  }

  void clear_idle_lanes(int slot) {
    if (samples % L == 0) return;
    T* const last = at({slot, 0}, groups - 1);
    for (int64_t i = 0; i < group_length(plan.slot_widths[slot]); i += L) {
      store(last + i, load_first(last + i, samples % L));
    }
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
  template <typename Stored, typename Visit>
  void for_each_square(const Table& table, const Stored* rows, const Visit& visit) const {
    // Hardware prefetchers lose track of many short rows read at once, so fetch a group ahead.
    const int64_t step = table.size(), row_bytes = step * sizeof(Stored);
    const int ahead = step >= L && row_bytes <= 1024 ? L : 0;
    for (int64_t group = 0; group < groups; ++group) {
      const int height = lanes_from<T>(group * L, samples);
      for (int64_t column = 0; column < step; column += L) {
        const Stored* const corner = rows + group * L * step + column;
        for (int i = 0; i < ahead; ++i) prefetch(corner, (ahead + i) * row_bytes);
        visit(group, column, height, lanes_from<T>(column, step));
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
