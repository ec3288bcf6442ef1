// One worker's share of the parameters' gradients.
#pragma once

#include "cpu/derivatives/dots.h"
#include "cpu/derivatives/sample_lanes.h"

namespace batchops::cpu {

// Flags the parameters whose gradients are summed as their transposes, to waste fewer lanes.
template <typename T>
std::vector<bool> flipped_gradients(const Plan& plan, size_t parameters) {
  if (parameters == 0) return {};
  std::vector<double> gains(parameters);
  for (const Instruction& each : plan.instructions) {
    if (each.op != Op::kOuter) continue;
    const double upright = each.width * round_up(each.depth, kLanes<T>);
    const double flipped = each.depth * round_up(each.width, kLanes<T>);
    gains[each.matrix.parameter] += (each.end - each.begin) * (upright - 1.2 * flipped);
  }
  std::vector<bool> flags;
  for (const double gain : gains) flags.push_back(gain > 0);
  return flags;
}

template <typename T>
class GradientSums {
  static constexpr int L = kLanes<T>;

 public:
  GradientSums() = default;

  // The leader sums straight into `gradients` where it can, on top of their contents if it `adds`.
  GradientSums(const Batch<T>& batch, std::span<T* const> gradients,
               const std::vector<bool>& flipped, bool leads, bool adds)
      : sums_(gradients.size()), adds_(adds) {
    int64_t length = 0;
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i]) continue;
      const Weights<T> w = flipped[i] ? batch.parameters[i].transpose() : batch.parameters[i];
      const bool direct = leads && (!flipped[i] || w.rows == 1 || w.columns == 1);
      sums_[i] = {gradients[i],  direct ? gradients[i] : nullptr, w.rows, w.columns, flipped[i],
                  direct && adds};
      if (!direct) length += round_up(sums_[i].size(), L);
    }
    memory_ = Recycled<T>(length);
    T* next = memory_.data();
    for (Sum& sum : sums_) {
      if (!sum.data) sum.data = std::exchange(next, next + round_up(sum.size(), L));
    }
  }

  // Adds the tile's part of an outer instruction.
  template <typename Layout>
  void add(Layout& tile, const Instruction& instruction) {
    Sum& sum = sums_[instruction.matrix.parameter];
    const derivatives::Matrix m = sum.flipped ? instruction.matrix.transpose() : instruction.matrix;
    Block block{sum.data + m.row * sum.columns + m.column, sum.columns, instruction.width,
                instruction.depth};
    if (sum.flipped) std::swap(block.rows, block.columns), std::swap(block.side, block.other_side);
    if (int64_t{block.rows} * block.columns < sum.size()) sum.start();
    const std::span<const Pair> pairs = items_of(tile.plan.pairs, instruction);
    const size_t at_once = ceil_div(kDepth, tile.samples);
    for (size_t done = 0; done < pairs.size(); done += at_once) {
      block.accumulate = std::exchange(sum.started, true);
      add_some(tile, block, pairs.subspan(done, std::min(at_once, pairs.size() - done)));
    }
  }

  // Rounding would grow with the batch, so the sums move to doubles every so often.
  void finish_tile() {
    constexpr int kTilesBetweenMoves = 32;
    if (std::is_same_v<T, double> || ++tiles_ % kTilesBetweenMoves != 0) return;
    for (Sum& sum : sums_) {
      if (!std::exchange(sum.started, false)) continue;
      sum.totals.resize(sum.size());
      for (int64_t i = 0; i < sum.size(); ++i) sum.totals[i] += sum.data[i];
    }
  }

  void finish_tiles() {
    for (Sum& sum : sums_) {
      sum.start();
      for (size_t i = 0; i < sum.totals.size(); ++i) sum.data[i] += sum.totals[i];
    }
  }

  // Called on the leader's, to add the others' in order and complete the gradients.
  void collect(std::span<const GradientSums> others) {
    for (size_t i = 0; i < sums_.size(); ++i) {
      const Sum& sum = sums_[i];
      parallel_for(others.empty() ? 0 : sum.size(), 1 << 15, [&](int64_t begin, int64_t end) {
        for (const GradientSums& other : others) {
          const T* __restrict from = other.sums_[i].data;
          for (int64_t at = begin; at < end; ++at) sum.data[at] += from[at];
        }
      });
      if (sum.data != sum.gradient) write_transposed(sum);
    }
  }

 private:
  static constexpr int64_t kDepth = 256;

  // `data` is dense, and holds nothing until it is started.
  struct Sum {
    T *gradient = nullptr, *data = nullptr;
    int64_t rows = 0, columns = 0;
    bool flipped = false, started = false;
    std::vector<double> totals{};

    int64_t size() const { return rows * columns; }
    void start() {
      if (!std::exchange(started, true)) std::fill_n(data, size(), T(0));
    }
  };

  struct Block {
    T* corner;
    int64_t step;
    int rows, columns;
    int Pair::*side = &Pair::left, Pair::*other_side = &Pair::right;
    bool accumulate = true;
  };

  template <typename Layout>
  static void add_some(Layout& tile, const Block& block, std::span<const Pair> pairs) {
    if constexpr (std::is_same_v<Layout, SampleLanes<T>>) {
      const int64_t steps = pairs.size() * tile.groups, padded = round_up(block.columns, L);
      const double by_dots = block.rows * round_up(block.columns, kDotRows) * dot_cost(steps);
      const double by_panels =
          steps * (std::max(block.rows * padded, int64_t{8} * L) + 3.0 * block.rows + 8.0 * padded);
      if (by_dots < by_panels) return add_by_dots(tile, block, pairs);
    }
    const Staged<T> a = tile.stage_scalars(pairs, block.side, block.rows, tile.workspace.left);
    const Staged<T> b =
        tile.stage_vectors(pairs, block.other_side, block.columns, tile.workspace.right);
    const int64_t depth = pairs.size() * tile.samples;
    // A shallow product is bound by memory, and so takes a few whole rows at a time.
    const int64_t height = block.rows * block.step < 1 << 15 ? block.rows : 6 * (1 + depth / 8);
    tile.share(block.rows, 6, (depth + 8.0) * block.columns / L, [&](int64_t top, int64_t end) {
      for (; top < end; top += height) {
        const Matmul<T> matmul{std::min(height, end - top),
                               depth,
                               a.data + top * a.item_step,
                               a.item_step,
                               a.sample_step,
                               b.sample_step,
                               block.step,
                               block.accumulate};
        int64_t column = -L;
        multiply(matmul, ceil_div(block.columns, L), [&](int) {
          column += L;
          return Column<T>{b.data + column / L * b.item_step,
                           block.corner + top * block.step + column, nullptr,
                           lanes_from<T>(column, block.columns)};
        });
      }
    });
  }

  // With the samples in the lanes, each entry is a dot product. That suits a small or thin block.
  static void add_by_dots(SampleLanes<T>& tile, const Block& block, std::span<const Pair> pairs) {
    for (const Pair& pair : pairs) {
      tile.clear_idle_lanes(pair.left);
      tile.clear_idle_lanes(pair.right);
    }
    const int64_t groups = tile.groups, rows = block.rows, columns = block.columns;
    for (int64_t column = 0; column < columns; column += kDotRows) {
      const int width = std::min<int64_t>(kDotRows, columns - column);
      for_each_dot_block<T>(rows, [&](auto dots, int64_t row) {
        for (const Pair& pair : pairs) {
          const T* a = tile.slots[pair.*block.other_side] + column * L;
          const T* b = tile.slots[pair.*block.side] + row * L;
          for (int64_t left = groups; left > 0; --left, a += columns * L, b += rows * L) {
            dots.add([&](int i) { return load<Vec<T>>(a + std::min(i, width - 1) * L); },
                     [&](int j) { return load<Vec<T>>(b + j * L); });
          }
        }
        BATCHOPS_UNROLLED for (int j = 0; j < decltype(dots)::kColumns; ++j) {
          T* const to = block.corner + (row + j) * block.step + column;
          auto totals = dots.totals(j);
          if (width == kDotRows) {
            for (int i = 0; i < kDotRows && block.accumulate; ++i) totals[i] += to[i];
            store(to, totals);
          } else {
            for (int i = 0; i < width; ++i) to[i] = totals[i] + (block.accumulate ? to[i] : 0);
          }
        }
      });
    }
  }

  void write_transposed(const Sum& sum) const {
    for (int64_t column = 0; column < sum.columns; column += L) {
      for (int64_t row = 0; row < sum.rows; row += L) {
        const int height = lanes_from<T>(row, sum.rows), width = lanes_from<T>(column, sum.columns);
        transpose<T>(
            height, width,
            [&](int i) { return load_first(sum.data + (row + i) * sum.columns + column, width); },
            [&](int i, Vec<T> value) {
              T* const to = sum.gradient + (column + i) * sum.rows + row;
              store_first(to, adds_ ? load_first(to, height) + value : value, height);
            });
      }
    }
  }

  std::vector<Sum> sums_;
  bool adds_ = false;
  int64_t tiles_ = 0;
  Recycled<T> memory_{0};
};

}  // namespace batchops::cpu
