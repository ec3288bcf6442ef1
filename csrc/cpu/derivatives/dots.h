// Dot products of several rows with several columns at once, where both lie along the lanes.
//
// Beside matmul.h this transposes no operand, but pays for a sum across the lanes at the end.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/derivatives/matmul.h"
#include "cpu/derivatives/transpose.h"

namespace batchops::cpu {

// The sums, a vector of each column and one of a row fit the vector registers.
constexpr int kDotRows = 4, kDotColumns = kPanelColumns * 3 / 2;

// The time of `steps` vectors of one dot product and of its sum across the lanes, in multiply-adds.
inline double dot_cost(int64_t steps) { return 1.2 * steps + 5; }

template <typename T, int Columns>
struct DotBlock {
  using Totals = std::array<T, kDotRows>;
  static constexpr int kColumns = Columns;
  Vec<T> sums[kDotRows][Columns] = {};

  // row(i) and column(j) give the next vector of each.
  template <typename Row, typename Column>
  BATCHOPS_INLINE void add(const Row& row, const Column& column) {
    Vec<T> columns[Columns];
    BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) columns[j] = column(j);
    BATCHOPS_UNROLLED for (int i = 0; i < kDotRows; ++i) {
      const Vec<T> next = row(i);
      BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) sums[i][j] += next * columns[j];
    }
  }

  // Column j's dot product with each row.
  BATCHOPS_INLINE Totals totals(int j) const {
    const Vec<T> pairs[] = {fold<1>(sums[0][j], sums[1][j]), fold<1>(sums[2][j], sums[3][j])};
    if constexpr (kLanes<T> == 2) {
      return load<Totals>(pairs);
    } else {
      return add_halves<kLanes<T>>(fold<2>(pairs[0], pairs[1]));
    }
  }

 private:
  // Adds neighbouring runs of lanes. Those of `a` and of `b` alternate in the result.
  template <int Run>
  static BATCHOPS_INLINE Vec<T> fold(Vec<T> a, Vec<T> b) {
    using Runs = Exchange<Run, kLanes<T>>;
    return pick_lanes<Runs::low>(a, b) + pick_lanes<Runs::high>(a, b);
  }

  template <int Lanes>
  static BATCHOPS_INLINE Totals add_halves(Vec<T, Lanes> whole) {
    if constexpr (Lanes == kDotRows) {
      return load<Totals>(&whole);
    } else {
      Vec<T, Lanes / 2> halves[2];
      store(halves, whole);
      return add_halves<Lanes / 2>(halves[0] + halves[1]);
    }
  }
};

// Calls visit(block, first) with an empty DotBlock for each run of the columns.
template <typename T, int Columns = kDotColumns, typename Visit>
BATCHOPS_INLINE void for_each_dot_block(int64_t count, const Visit& visit, int64_t first = 0) {
  // A last block of one column would be slow, so the two before it share with it.
  for (; count - first >= Columns && (Columns < 3 || count - first != Columns + 1);
       first += Columns) {
    visit(DotBlock<T, Columns>{}, first);
  }
  if constexpr (Columns > 1) for_each_dot_block<T, Columns - 1>(count, visit, first);
}

}  // namespace batchops::cpu
