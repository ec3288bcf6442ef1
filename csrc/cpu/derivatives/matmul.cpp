#include "cpu/derivatives/matmul.h"

#include "cpu/derivatives/transpose.h"
#include "cpu/runtime.h"

namespace batchops::cpu {
namespace {

template <typename T, int Rows, int Columns, bool Prefetches>
BATCHOPS_INLINE void multiply_block(const Matmul<T>& m, const Column<T>* columns, int64_t row,
                                    int64_t ahead_step) {
  uintptr_t ahead = m.ahead + row * m.depth * ahead_step / Rows;
  Vec<T> sums[Rows][Columns] = {};
  const T* a = m.a + row * m.a_row_step;
  int64_t b_offset = 0;
  for (int64_t k = m.depth; k > 0; --k, a += m.a_depth_step, b_offset += m.b_depth_step) {
    if (Prefetches) __builtin_prefetch(reinterpret_cast<void*>(ahead += ahead_step), 0, 2);
    Vec<T> b[Columns];
    BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) b[j] =
        load<Vec<T>>(columns[j].b + b_offset);
    BATCHOPS_UNROLLED for (int i = 0; i < Rows; ++i) {
      const Vec<T> scalar = splat(a[i * m.a_row_step]);
      BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) sums[i][j] += scalar * b[j];
    }
  }
  const auto c = [&](int i, int j) { return columns[j].c + (row + i) * m.c_row_step; };
  if (m.bias) {
    BATCHOPS_UNROLLED for (int i = 0; i < Rows; ++i) {
      const Vec<T> bias = splat(m.bias[(row + i) * m.bias_step]);
      BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) sums[i][j] += bias;
    }
  }
  if (columns[0].gain) {
    BATCHOPS_UNROLLED for (int i = 0; i < Rows; ++i) {
      BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) {
        sums[i][j] *= load<Vec<T>>(columns[j].gain + (row + i) * m.c_row_step);
      }
    }
  }
  if (const int lanes = columns[Columns - 1].lanes; lanes < kLanes<T>) {
    BATCHOPS_UNROLLED for (int i = 0; i < Rows; ++i) {
      BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) {
        const int count = j == Columns - 1 ? lanes : kLanes<T>;
        if (m.accumulate) sums[i][j] += load_first(c(i, j), count);
      }
    }
    BATCHOPS_UNROLLED for (int i = 0; i < Rows; ++i) {
      BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) {
        store_first(c(i, j), sums[i][j], j == Columns - 1 ? lanes : kLanes<T>);
      }
    }
    return;
  }
  if (m.accumulate) {
    BATCHOPS_UNROLLED for (int i = 0; i < Rows; ++i) {
      BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) sums[i][j] += load<Vec<T>>(c(i, j));
    }
  }
  BATCHOPS_UNROLLED for (int i = 0; i < Rows; ++i) {
    BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) store(c(i, j), sums[i][j]);
  }
}

// Rows [row, end) in blocks of `Rows`. The arguments are copied so that no store can alias them.
template <typename T, int Rows, int Columns>
__attribute__((noinline)) void multiply_blocks(const Matmul<T>& matmul, const Column<T>* panel,
                                               int64_t row, int64_t end) {
  const Matmul<T> m = matmul;
  Column<T> columns[Columns];
  BATCHOPS_UNROLLED for (int j = 0; j < Columns; ++j) columns[j] = panel[j];
  if (Columns == kPanelColumns && Rows >= 5 && m.ahead_bytes > 0) {
    const int64_t step =
        std::min(kCacheLineBytes, ceil_div(m.ahead_bytes * Rows, m.rows * m.depth));
    for (; row < end; row += Rows) multiply_block<T, Rows, Columns, true>(m, columns, row, step);
  }
  for (; row < end; row += Rows) multiply_block<T, Rows, Columns, false>(m, columns, row, 0);
}

// Covers the rows from `row` with blocks of `Rows` and of one less. A short last block would have
// too few sums to hide the latency of a multiply-add.
template <typename T, int Rows, int Columns>
void multiply_rows(const Matmul<T>& m, const Column<T>* panel, int64_t row) {
  const int64_t left = m.rows - row, blocks = (left + Rows - 1) / Rows;
  const int64_t full_blocks = left - blocks * (Rows - 1);
  if (full_blocks > 0) {
    multiply_blocks<T, Rows, Columns>(m, panel, row, row + full_blocks * Rows);
    row += full_blocks * Rows;
  }
  if constexpr (Rows > 1) {
    if (row < m.rows) multiply_rows<T, Rows - 1, Columns>(m, panel, row);
  }
}

template <typename T, int Columns>
void multiply_columns(const Matmul<T>& matmul, const Column<T>* columns, int count) {
  if constexpr (Columns > 1) {
    if (count < Columns) return multiply_columns<T, Columns - 1>(matmul, columns, count);
  }
  multiply_rows<T, Columns == 1 ? 8 : 6, Columns>(matmul, columns, 0);
}

}  // namespace

template <typename T>
void multiply_panel(const Matmul<T>& matmul, const Column<T>* columns, int count) {
  multiply_columns<T, kPanelColumns>(matmul, columns, count);
}

template void multiply_panel(const Matmul<float>&, const Column<float>*, int);
template void multiply_panel(const Matmul<double>&, const Column<double>*, int);

}  // namespace batchops::cpu
