// A tile: a plan's slots for a few samples, which stay in cache from the inputs to the results.
//
// A slot is a list of groups. The two layouts differ in what a group is:
//   sample_lanes.h    a vector of samples, with one vector for each feature
//   feature_lanes.h   one sample, with its features padded to whole vectors
#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "cpu/derivatives/kernels.h"
#include "cpu/derivatives/recycled.h"
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace batchops::cpu {

using derivatives::Instruction;
using derivatives::kNone;
using derivatives::Op;
using derivatives::Pair;
using derivatives::Piece;
using derivatives::Place;
using derivatives::Plan;
using derivatives::Table;
using derivatives::TablePart;

// Scratch memory that grows to the largest size asked of it, and loses its contents as it does.
template <typename T>
class Spare {
 public:
  T* take(int64_t count) {
    if (count > capacity_) {
      memory_ = Recycled<T>(count);
      capacity_ = count;
    }
    return memory_.data();
  }

  void release_if_large() {
    constexpr int64_t kMostBytesKept = 2 << 20;
    if (capacity_ * int64_t{sizeof(T)} > kMostBytesKept) *this = {};
  }

 private:
  Recycled<T> memory_{0};
  int64_t capacity_ = 0;
};

// The addresses of the slots that a kDots instruction names.
template <typename T>
struct DotOperands {
  std::vector<const T*> rows, sources;
  std::vector<T*> results;
};

// Each thread keeps this between calls, so a small call finds it allocated and in cache.
template <typename T>
struct Workspace {
  Spare<T> slots, rows, left, right, results, packed;
  DotOperands<T> dots;
  std::vector<T*> slot_addresses;

  static Workspace& of_this_thread() {
    thread_local Workspace workspace;
    return workspace;
  }
};

// Item i of sample k is at data[i * item_step + k * sample_step].
template <typename T>
struct Staged {
  const T* data;
  int64_t item_step, sample_step;
};

// Threads share no product of fewer vector multiply-adds than this.
constexpr double kLeastSharedWork = 80e3;

template <typename T>
struct Tile {
  // `group_length` gives the elements in one group of a slot of some width.
  Tile(const Plan& plan, const Batch<T>& batch, int64_t groups, int64_t (*group_length)(int64_t))
      : plan(plan), batch(batch) {
    int64_t length = 0;
    for (const int width : plan.slot_widths) length += groups * group_length(width);
    T* next = workspace.slots.take(length);
    slots.clear();
    for (const int width : plan.slot_widths) {
      slots.push_back(next);
      next += groups * group_length(width);
    }
    slots.push_back(next);
  }

  ~Tile() {
    Workspace<T>& w = workspace;
    for (Spare<T>* spare : {&w.slots, &w.rows, &w.left, &w.right, &w.results}) {
      spare->release_if_large();
    }
  }

  void clear_loaded_slots() { std::fill(slots[0], slots[plan.loaded_slots], T(0)); }

  Weights<T> matrix(const Instruction& of) const {
    static constexpr T kOne = 1;
    if (of.matrix.parameter == derivatives::kOnes) return {&kOne, of.width, of.depth, 0, 0};
    Weights<T> w = batch.parameters[of.matrix.parameter];
    if (of.matrix.transposed) w = w.transpose();
    w.data += of.matrix.row * w.row_step + of.matrix.column * w.column_step;
    return {w.data, of.width, of.depth, w.row_step, w.column_step};
  }

  Weights<T> bias(const Instruction& of) const {
    const Weights<T>& b = batch.parameters[of.bias];
    return {b.data + of.matrix.row * b.row_step, of.width, 1, b.row_step, 0};
  }

  const DotOperands<T>& dot_operands(const Instruction& of) const {
    DotOperands<T>& dots = workspace.dots;
    dots.rows.clear(), dots.sources.clear(), dots.results.clear();
    for (int i = 0; i < of.width; ++i) dots.rows.push_back(slots[plan.rows[of.source + i]]);
    for (const Pair& pair : items_of(plan.pairs, of)) {
      dots.sources.push_back(slots[pair.right]);
      dots.results.push_back(slots[pair.left]);
    }
    return dots;
  }

  // Calls body(begin, end) on ranges that cover the rows and start at multiples of `unit`.
  template <typename Body>
  void share(int64_t rows, int64_t unit, double work_per_row, const Body& body) const {
    if (!shares || rows * work_per_row < kLeastSharedWork) return body(int64_t{0}, rows);
    const int64_t grain = 1 + kLeastSharedWork / 4 / (unit * work_per_row);
    parallel_for(ceil_div(rows, unit), grain, [&](int64_t begin, int64_t end) {
      body(begin * unit, std::min(end * unit, rows));
    });
  }

  const Plan& plan;
  const Batch<T>& batch;
  Workspace<T>& workspace = Workspace<T>::of_this_thread();
  std::vector<T*>& slots = workspace.slot_addresses;
  int64_t samples = 0, groups = 0;  // in use now
  std::vector<Dense<T>> own_matrices =
      std::vector<Dense<T>>(batch.own_matrices.size());  // these samples'
  bool shares = false;                                   // whether other threads are free to help
};

}  // namespace batchops::cpu
