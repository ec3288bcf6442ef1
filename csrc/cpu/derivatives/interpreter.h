// Runs a plan on one tile after another, in either layout.
#pragma once

#include "cpu/derivatives/elementwise.h"
#include "cpu/derivatives/tile.h"

namespace batchops::cpu {

template <typename T, typename Layout>
class Interpreter {
 public:
  Interpreter(const Plan& plan, const Batch<T>& batch, int64_t groups)
      : tile(plan, batch, groups),
        plan_(plan),
        batch_(batch),
        staging_(batch.own_matrices.size()) {}

  // Runs `count` samples from `first`. outer(instruction) deals with the outer products.
  template <typename Outer>
  void run(int64_t first, int64_t count, const Outer& outer) {
    tile.samples = count;
    tile.groups = ceil_div(count, Layout::kGroupSamples);
    tile.clear_loaded_slots();
    for (size_t i = 0; i < plan_.loads.size(); ++i) {
      std::visit([&](const auto* rows) { tile.add_rows(i, rows); },
                 dense_rows(batch_.loads[i], first, count, tile.workspace.rows));
    }
    for (size_t i = 0; i < batch_.own_matrices.size(); ++i) {
      tile.own_matrices[i] = dense_rows(batch_.own_matrices[i], first, count, staging_[i]);
    }
    for (const Instruction& instruction : plan_.instructions) {
      if (instruction.op == Op::kOuter) {
        outer(instruction);
      } else {
        execute(instruction);
      }
    }
    for (size_t i = 0; i < plan_.stores.size(); ++i) {
      std::visit([&](auto* rows) { tile.write_rows(i, rows); },
                 dense_rows(batch_.stores[i], first, count, tile.workspace.rows));
    }
  }

  static Dense<T> dense_rows(const Rows<T>& rows, int64_t first, int64_t count, Spare<T>& staging) {
    if (!rows.copy) {
      return std::visit([&](auto* all) { return Dense<T>(all + first * rows.columns); },
                        rows.dense);
    }
    T* const copy = staging.take(count * rows.columns);
    rows.copy(first, count, copy);
    return copy;
  }

  Layout tile;

 private:
  void execute(const Instruction& instruction) {
    if (instruction.op == Op::kProduct) return tile.product(instruction);
    if (instruction.op == Op::kDots) return tile.dots(instruction);
    const int64_t length = tile.groups * Layout::group_length(instruction.width);
    T* const* const slots = tile.slots.data();
    if (instruction.op == Op::kActivate) {
      std::array<T*, derivatives::kOrders> targets{};
      for (size_t i = 0; i < targets.size(); ++i) {
        if (instruction.targets[i] != kNone) targets[i] = slots[instruction.targets[i]];
      }
      return activate(instruction.activation, slots[instruction.source], targets, length);
    }
    const int target = instruction.targets[0];
    if (instruction.op == Op::kSum) {
      return sum_terms(items_of(plan_.terms, instruction), slots, slots[target], length);
    }
    std::fill_n(slots[target], length, T(0));
    for (const Piece& piece : items_of(plan_.pieces, instruction)) {
      for (int64_t group = 0; group < tile.groups; ++group) {
        const T* __restrict from = tile.at({piece.source, piece.from}, group);
        T* __restrict to = tile.at({target, piece.to}, group);
        for (int64_t i = 0; i < Layout::run_length(piece.length); ++i) to[i] += from[i];
      }
    }
  }

  const Plan& plan_;
  const Batch<T>& batch_;
  std::vector<Spare<T>> staging_;
};

// Calls visit(first, count) on each tile in one worker's even share of the groups.
template <typename Layout, typename Visit>
void for_each_tile(int64_t samples, int64_t tile_groups, int64_t worker, int64_t workers,
                   const Visit& visit) {
  const int64_t groups = ceil_div(samples, Layout::kGroupSamples);
  const auto start = [&](int64_t of) {
    const int64_t group = groups / workers * of + std::min(of, groups % workers);
    return std::min(samples, group * Layout::kGroupSamples);
  };
  const int64_t end = start(worker + 1), step = tile_groups * Layout::kGroupSamples;
  for (int64_t first = start(worker); first < end; first += step) {
    visit(first, std::min(step, end - first));
  }
}

template <typename T, typename Layout>
int64_t group_bytes(const Plan& plan) {
  int64_t length = 1;
  for (const int width : plan.slot_widths) length += Layout::group_length(width);
  return length * sizeof(T);
}

}  // namespace batchops::cpu
