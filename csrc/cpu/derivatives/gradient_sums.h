// One worker's share of the parameters' gradients: a padded matrix for each outer instruction.
#pragma once

#include "cpu/derivatives/matmul.h"
#include "cpu/derivatives/tile.h"

namespace batchops::cpu {

template <typename T>
class GradientSums {
  static constexpr int L = kLanes<T>;

 public:
  void start(const Plan& plan) {
    for (const Instruction& instruction : plan.instructions) {
      if (instruction.op != Op::kOuter) continue;
      const int64_t rows = instruction.width, columns = instruction.depth;
      // The lanes run along whichever side wastes fewer of them.
      const bool flipped = round_up(rows, L) * columns < rows * round_up(columns, L);
      blocks_.push_back({&instruction, length_, round_up(flipped ? rows : columns, L), flipped});
      length_ += blocks_.back().step * (flipped ? columns : rows);
    }
    sums_ = Scratch<T>(length_);
    std::fill_n(sums_.data(), length_, T(0));
  }

  // Adds the tile's part of the next outer instruction.
  template <typename Layout>
  void add_next(const Layout& tile, std::span<const Pair> pairs) {
    constexpr int64_t kDepth = 256;
    const Block& block = blocks_[next_block_++];
    int rows = block.instruction->width, columns = block.instruction->depth;
    int Pair::*row_side = &Pair::left, Pair::*column_side = &Pair::right;
    if (block.flipped) std::swap(rows, columns), std::swap(row_side, column_side);
    const size_t at_once = ceil_div(kDepth, tile.samples);
    for (size_t done = 0; done < pairs.size(); done += at_once) {
      const auto some = pairs.subspan(done, std::min(at_once, pairs.size() - done));
      const Staged<T> a = tile.stage_scalars(some, row_side, rows, tile.workspace.left);
      const Staged<T> b = tile.stage_vectors(some, column_side, columns, tile.workspace.right);
      const Matmul<T> matmul{rows,          std::ssize(some) * tile.samples,
                             a.data,        a.item_step,
                             a.sample_step, b.sample_step,
                             block.step,    true};
      int64_t column = -1;
      multiply(matmul, block.step / L, [&](int) {
        ++column;
        return Column<T>{b.data + column * b.item_step, &sums_[block.offset + column * L]};
      });
    }
  }

  // Rounding would grow with the batch, so the sums move to doubles every so often.
  void finish_tile() {
    constexpr int kTilesBetweenMoves = 32;
    next_block_ = 0;
    if (++tiles_ % kTilesBetweenMoves != 0) return;
    totals_.resize(length_);
    for (int64_t i = 0; i < length_; ++i) totals_[i] += std::exchange(sums_[i], T(0));
  }

  void add_to(std::span<T* const> gradients, const std::vector<Weights<T>>& parameters) {
    for (size_t i = 0; i < totals_.size(); ++i) sums_[i] += totals_[i];
    for (const Block& block : blocks_) {
      const Instruction& instruction = *block.instruction;
      const derivatives::Matrix& matrix = instruction.matrix;
      const int64_t step = parameters[matrix.parameter].columns;
      const T* const from = &sums_[block.offset];
      for (int64_t i = 0; i < instruction.width; ++i) {
        T* const to = gradients[matrix.parameter] + (matrix.row + i) * step + matrix.column;
        if (block.flipped) {
          for (int64_t j = 0; j < instruction.depth; ++j) to[j] += from[j * block.step + i];
        } else {
          for (int64_t j = 0; j < instruction.depth; ++j) to[j] += from[i * block.step + j];
        }
      }
    }
  }

 private:
  struct Block {
    const Instruction* instruction;
    int64_t offset, step;
    bool flipped;  // stored as the transpose
  };

  std::vector<Block> blocks_;
  size_t next_block_ = 0;
  int64_t length_ = 0, tiles_ = 0;
  Scratch<T> sums_{0};
  std::vector<double> totals_;
};

}  // namespace batchops::cpu
