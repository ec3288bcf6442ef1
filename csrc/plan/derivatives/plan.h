// A plan: flat instructions that compute one sample's results, for any back end to interpret.
//
// A slot holds one vector of features. Slots are reused once their contents are dead.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "plan/derivatives/program.h"

namespace batchops::derivatives {

constexpr int kOnes = -2;  // in place of a parameter: a matrix of ones

// The block of a parameter that starts at (row, column), counted after any transposition.
// A parameter with one dim is a column.
struct Matrix {
  int parameter = kNone;
  int row = 0, column = 0;
  bool transposed = false;
  // If set, the matrix is each sample's own: the gradient of this output's parameter Jacobian.
  int output = kNone;

  Matrix transpose() const { return {parameter, column, row, !transposed, output}; }
};

// scale * factors[0] * ... * factors[count - 1], feature by feature.
struct Term {
  double scale = 1;
  int count = 0;
  std::array<int, 3> factors{};
};

struct Pair {
  int left, right;
  int gain = kNone;  // scales a product feature by feature; all of its pairs have one, or none
};

constexpr int kOrders = 4;

enum class Op {
  kProduct,   // for each pair: left = gain * (matrix @ right), plus `bias` in the first `biased`
  kOuter,     // the matrix's gradient gains outer(left, right) for each pair
  kActivate,  // targets[k] = the k-th derivative of the activation at `source`; may work in place
  kSum,       // targets[0] = the sum of the terms; may work in place
  kGather,    // targets[0] = the sum of the pieces, and zero where there is none
  kDots,      // for each pair: feature i of left = dot(row i, right), where the rows are slots too
};

struct Instruction {
  Op op;
  int width;               // of the target, or the matrix's rows
  int depth = 0;           // the matrix's columns
  int begin = 0, end = 0;  // the range of the plan's pairs, terms or pieces
  std::array<int, kOrders> targets{kNone, kNone, kNone, kNone};
  int source = kNone;  // for kDots, the position of the first of the plan's `rows`
  Activation activation{};
  Matrix matrix{};
  int bias = kNone, biased = 0;
  int output = kNone;  // for kOuter in a parameter Jacobian: whose gradient this is
};

// One feature of a slot. Slot kNone reads as zero and drops what is written to it.
struct Place {
  int slot = kNone, feature = 0;
};

// Where each column of a tensor's row lives.
using Table = std::vector<Place>;

// Column `column + j + i * step` of a table is i features past column `column + j`, for each
// j < width and i < height. Only a part of height one may have columns with no slot.
struct TablePart {
  int column, step, width, height;
};

// A GPU's plan has no kDots, derived matrices or table parts.
enum class Processor { kCpu, kGpu };

// A matrix that depends on the parameters alone, so that a call computes it only once.
struct Derived {
  int rows, columns;
};

struct Plan {
  std::vector<int> slot_widths;
  // The first `loaded_slots` slots start as zeros, and each column of `loads` is added to its
  // place.
  int loaded_slots = 0;
  std::vector<Table> loads, stores;
  std::vector<std::vector<TablePart>> load_parts, store_parts;
  std::vector<Instruction> instructions;
  std::vector<Pair> pairs;
  std::vector<Term> terms;
  std::vector<Piece> pieces;
  std::vector<int> rows;

  // These are numbered after the parameters. Run on one sample, `prologue` stores them, and
  // `epilogue` loads their gradients and adds to those of the parameters.
  std::vector<Derived> derived;
  std::unique_ptr<Plan> prologue, epilogue;
};

// Roughly the time that one feature of an instruction takes, in multiply-adds.
inline int64_t cost_per_feature(const Instruction& instruction) {
  const int64_t count = instruction.end - instruction.begin;
  switch (instruction.op) {
    case Op::kProduct:
      return count * (instruction.depth + 2);
    case Op::kDots:
      return count * (instruction.depth * 5 / 4 + 4);
    case Op::kOuter:
      return count * (instruction.depth + 10);
    case Op::kActivate:
      return 24;
    default:
      return 2 + 4 * count;
  }
}

inline int64_t cost_per_sample(const Plan& plan) {
  int64_t cost = 1;
  for (const Instruction& each : plan.instructions) cost += each.width * cost_per_feature(each);
  for (const Table& table : plan.loads) cost += 8 * table.size();
  for (const Table& table : plan.stores) cost += 8 * table.size();
  constexpr int kUsualBatch = 32;
  for (const Plan* once : {plan.prologue.get(), plan.epilogue.get()}) {
    if (once) cost += cost_per_sample(*once) / kUsualBatch;
  }
  return cost;
}

template <typename Item>
std::span<const Item> items_of(const std::vector<Item>& all, const Instruction& of) {
  return {all.data() + of.begin, all.data() + of.end};
}

}  // namespace batchops::derivatives
