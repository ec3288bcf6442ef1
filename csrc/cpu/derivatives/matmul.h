// The one matrix product behind every linear layer, its transpose and its weight gradient.
//
//   C[row][column] = sum over k of A[row][k] * B[k][column]
//
// A holds scalars at any strides. A column of B or C is one vector wide and has its own address,
// so no operand needs packing and columns can come from many slots.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/simd.h"

#define BATCHOPS_UNROLLED _Pragma("GCC unroll 8")

namespace batchops::cpu {

// Six rows of this many vectors, and one more row of B, fit the vector registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kPanelColumns = 4;
#else
constexpr int kPanelColumns = 2;
#endif

template <typename T>
struct Matmul {
  int64_t rows, depth;
  const T* a;
  int64_t a_row_step, a_depth_step, b_depth_step, c_row_step;
  bool accumulate = false;  // add to C
  const T* bias = nullptr;  // add one scalar to each row
  int64_t bias_step = 0;
  uintptr_t ahead = 0;  // memory to bring into the second-level cache during each panel
  int64_t ahead_bytes = 0;
};

template <typename T>
struct Column {
  const T* b;
  T* c;
  const T* gain = nullptr;  // laid out as C, which it scales; all columns have one, or none
  int lanes = kLanes<T>;    // that C has; fewer only in the last column
};

// `count` is at most kPanelColumns.
template <typename T>
void multiply_panel(const Matmul<T>& matmul, const Column<T>* columns, int count);

// Calls next(place) once for each column, in order; `place` is its position in its panel.
template <typename T, typename Next>
void multiply(const Matmul<T>& matmul, int64_t columns, Next next) {
  while (columns > 0) {
    // A panel of one column would be slow, so the last two panels share what is left.
    const int count = columns == kPanelColumns + 1 ? (kPanelColumns + 2) / 2
                                                   : std::min<int64_t>(columns, kPanelColumns);
    Column<T> panel[kPanelColumns];
    for (int place = 0; place < count; ++place) panel[place] = next(place);
    multiply_panel(matmul, panel, count);
    columns -= count;
  }
}

}  // namespace batchops::cpu
