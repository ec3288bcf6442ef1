// The method depends on the shapes alone, so that the weights' strides never change the bits.
#include "cpu/derivatives/feature_products.h"

#include "cpu/derivatives/dots.h"
#include "cpu/derivatives/half_vectors.h"
#include "cpu/derivatives/tile.h"

namespace batchops::cpu {
namespace {

constexpr double kTransposeCost = 7;  // for each vector

template <typename T>
double cost_by_dots(int64_t rows, int64_t depth, bool transposed, int64_t count) {
  const int64_t steps = ceil_div(depth, kLanes<T>);
  return round_up(rows, kDotRows) * (count * dot_cost(steps) + steps) +
         transposed * kTransposeCost * round_up(rows, kLanes<T>) * steps;
}

template <typename T>
double cost_by_panels(int64_t rows, int64_t depth, bool transposed, int64_t count) {
  constexpr int64_t kSumsInFlight = 8;
  const int64_t vectors = ceil_div(rows, kLanes<T>);
  const double packing = transposed ? 2 * depth : kTransposeCost * round_up(depth, kLanes<T>);
  return double(std::max(vectors * count, kSumsInFlight)) * (depth + 2) + vectors * packing;
}

// Writes one vector for each column of `w`, holding its rows from `row` on.
template <typename T>
void pack(const Weights<T> w, int64_t row, T* to, int64_t step) {
  constexpr int L = kLanes<T>;
  const int height = lanes_from<T>(row, w.rows);
  const T* const from = w.data + row * w.row_step;
  if (w.row_step == 1) {
    for (int64_t k = 0; k < w.columns; ++k) {
      const T* const column = from + k * w.column_step;
      prefetch(column, kPanelColumns * kVectorBytes);
      store(to + k * step, load_first(column, height));
    }
  } else if (w.column_step == 1 && w.columns > 2) {
    for (int64_t k = 0; k < w.columns; k += L) {
      const int width = lanes_from<T>(k, w.columns);
      const auto write = [&](int i, Vec<T> value) { store(to + (k + i) * step, value); };
      if (height == L && width == L) {
        transpose<T>(L, L, [&](int i) { return load<Vec<T>>(from + i * w.row_step + k); }, write);
      } else {
        const auto read = [&](int i) { return load_first(from + i * w.row_step + k, width); };
        transpose<T>(height, width, read, write);
      }
    }
  } else {
    for (int64_t k = 0; k < w.columns; ++k) {
      store(to + k * step, load_strided(from + k * w.column_step, w.row_step, height));
    }
  }
}

// Element k of a row is at row(i)[k / L * row_vector_step + k % L]. Only `height` rows exist.
template <typename T, typename Row, typename Source, typename Result>
BATCHOPS_INLINE void dot_rows(const Row& row, int height, int64_t row_vector_step, int64_t count,
                              const Source& source, const Result& result, int64_t depth) {
  constexpr int L = kLanes<T>;
  decltype(row(0)) rows[kDotRows];
  for (int i = 0; i < kDotRows; ++i) rows[i] = row(std::min(i, height - 1));
  for_each_dot_block<T>(count, [&](auto block, int64_t first) {
    const T* sources[kDotColumns];
    for (int j = 0; j < decltype(block)::kColumns; ++j) sources[j] = source(first + j);
    int64_t k = 0, at = 0;
    for (; k + L <= depth; k += L, at += row_vector_step) {
      block.add([&](int i) { return load_first(rows[i] + at, L); },
                [&](int j) { return load<Vec<T>>(sources[j] + k); });
    }
    if (const int rest = depth - k; rest > 0) {
      block.add([&](int i) { return load_first(rows[i] + at, rest % L); },
                [&](int j) { return load_first(sources[j] + k, rest % L); });
    }
    BATCHOPS_UNROLLED for (int j = 0; j < decltype(block)::kColumns; ++j) {
      const auto totals = block.totals(j);
      if (L >= kDotRows || height > L) {
        store(result(first + j), totals);
      } else {
        store(result(first + j), load<Vec<T>>(&totals));
      }
    }
  });
}

// Stale lanes could hold numbers that are slow to compute on.
template <typename T>
void clear_padding(T* result, int64_t width) {
  if (width % kLanes<T> != 0) store(result + width / kLanes<T> * kLanes<T>, Vec<T>{});
}

template <typename T>
void multiply_by_dots(const FeatureProduct<T> p, int64_t begin, int64_t end) {
  constexpr int L = kLanes<T>, kHeight = std::max(L, kDotRows);
  const Weights<T> w = p.weights;
  const bool in_place = w.column_step == 1;
  Recycled<T> copy(in_place ? 0 : round_up(w.columns, L) * kHeight);
  for (int64_t j = 0; j < p.count; ++j) clear_padding(p.results + j * p.result_step, end);
  for (int64_t top = begin; top < end; top += kHeight) {
    const Weights<T> strip = w.rows_from(top, std::min<int64_t>(kHeight, end - top));
    for (int64_t k = 0; k < w.columns && !in_place; k += L) {
      pack(strip.transpose(), k, &copy[k * kHeight], L);
    }
    for (int row = 0; row < strip.rows; row += kDotRows) {
      dot_rows<T>(
          [&](int i) {
            return in_place ? strip.data + (row + i) * w.row_step : &copy[(row + i) * L];
          },
          strip.rows - row, in_place ? L : L * kHeight, p.count,
          [&](int64_t j) { return p.sources + j * p.source_step; },
          [&](int64_t j) { return p.results + j * p.result_step + top + row; }, w.columns);
    }
  }
}

// `p` with only `depth` of the weights' columns from `first`, and no rows from `end`.
template <typename T>
FeatureProduct<T> slab_of(FeatureProduct<T> p, int64_t first, int64_t depth, int64_t end) {
  p.weights = p.weights.transpose().rows_from(first, depth).transpose().rows_from(0, end);
  p.sources += first;
  return p;
}

template <typename T>
Matmul<T> matmul_of(const FeatureProduct<T>& p, int64_t weight_step, bool accumulate) {
  return {p.count, p.weights.columns, p.sources,     p.source_step,
          1,       weight_step,       p.result_step, accumulate};
}

// The last vector overlaps the one before it, so as not to read past the matrix.
template <typename T>
void multiply_in_place(const FeatureProduct<T>& p, int64_t begin, bool accumulate) {
  constexpr int L = kLanes<T>;
  const int64_t end = p.weights.rows, whole = end % L == 0 ? end : end / L * L - L;
  const Matmul<T> matmul = matmul_of(p, p.weights.column_step, accumulate);
  const auto column = [&](int64_t row) { return Column<T>{p.weights.data + row, p.results + row}; };
  multiply(matmul, (whole - begin) / L,
           [&, row = begin - L](int) mutable { return column(row += L); });
  if (whole == end) return;
  for (int64_t j = 0; j < p.count && !accumulate; ++j)
    clear_padding(p.results + j * p.result_step, end);
  const Column<T> last_two[] = {column(whole), column(end - L)};
  multiply_panel(matmul, last_two, 2);
}

// Packs a panel at a time. A large matrix would wait on memory, unless each product fetches ahead.
template <typename T>
void multiply_packed(const FeatureProduct<T>& p, int64_t begin, bool accumulate, bool prefetches) {
  constexpr int L = kLanes<T>, kHeight = kPanelColumns * L;
  const Weights<T>& w = p.weights;
  T* const packed = Workspace<T>::of_this_thread().packed.take(kHeight * w.columns);
  Matmul<T> matmul = matmul_of(p, L, accumulate);
  const int64_t panels = ceil_div(w.rows - begin, kHeight);
  int64_t row = begin - L;
  multiply(matmul, ceil_div(w.rows - begin, L), [&](int place) {
    row += L;
    if (prefetches && place == 0) {
      // What comes next in memory is the next panel, or else this panel's share of the next slab.
      const int64_t length =
          p.transposed ? w.columns * w.column_step / panels : kHeight * w.row_step;
      const int64_t start =
          (p.transposed ? panels + (row - begin) / kHeight : row / kHeight + 1) * length;
      matmul.ahead = reinterpret_cast<uintptr_t>(w.data) + start * sizeof(T);
      matmul.ahead_bytes = length * sizeof(T);
    }
    pack(w, row, packed + place * w.columns * L, L);
    return Column<T>{packed + place * w.columns * L, p.results + row};
  });
}

template <typename T>
void multiply_by_panels(const FeatureProduct<T>& p, int64_t begin, int64_t end) {
  const Weights<T>& w = p.weights;
  // A transposed matrix is read a few of the parameter's rows at a time, which prefetchers follow.
  const bool few = p.count <= 12, large = w.rows * w.columns > 1 << 15;
  const int64_t most_depth = !p.transposed ? 2048 : !large ? 256 : few ? 16 : 64;
  const int64_t depth = ceil_div(w.columns, ceil_div(w.columns, most_depth));
  const bool prefetches = large && (p.transposed ? end - begin == w.rows : depth == w.columns);
  for (int64_t k = 0; k < w.columns; k += depth) {
    const FeatureProduct<T> slab = slab_of(p, k, std::min(depth, w.columns - k), end);
    if (w.row_step == 1 && end - begin >= kLanes<T> && (few || !large)) {
      multiply_in_place(slab, begin, k > 0);
    } else {
      multiply_packed(slab, begin, k > 0, prefetches);
    }
  }
}

}  // namespace

template <typename T>
double feature_product_cost(int64_t rows, int64_t depth, bool transposed, int64_t count) {
  return std::min(cost_by_dots<T>(rows, depth, transposed, count),
                  cost_by_panels<T>(rows, depth, transposed, count));
}

template <typename T>
void multiply_features(const FeatureProduct<T>& p, int64_t begin, int64_t end) {
  const int64_t rows = p.weights.rows, depth = p.weights.columns;
  if (cost_by_dots<T>(rows, depth, p.transposed, p.count) <
      cost_by_panels<T>(rows, depth, p.transposed, p.count)) {
    multiply_by_dots(p, begin, end);
  } else {
    multiply_by_panels(p, begin, end);
  }
}

template <typename T, typename Stored>
void multiply_each(const FeatureProduct<T>& product, const Stored* matrices, int64_t matrix_step) {
  constexpr int L = kLanes<T>;
  const FeatureProduct<T> p = product;
  const Weights<T> w = p.weights;
  for (int64_t j = 0; j < p.count; ++j) {
    const Stored* const matrix = matrices + j * matrix_step;
    const T* const source = p.sources + j * p.source_step;
    T* const result = p.results + j * p.result_step;
    if (w.row_step != 1) {
      clear_padding(result, w.rows);
      for (int64_t top = 0; top < w.rows; top += kDotRows) {
        dot_rows<T>([&](int i) { return matrix + (top + i) * w.row_step; }, w.rows - top, L, 1,
                    [&](int64_t) { return source; }, [&](int64_t) { return result + top; },
                    w.columns);
      }
      continue;
    }
    // Independent sums hide the latency, and a few rows at a time keep the reads in order.
    constexpr int kDepth = 16, kSums = 4;
    for (int64_t first = 0; first < w.columns; first += kDepth) {
      const int depth = std::min<int64_t>(kDepth, w.columns - first);
      for (int64_t row = 0; row < w.rows; row += L) {
        const int height = lanes_from<T>(row, w.rows);
        const Stored* const corner = matrix + first * w.column_step + row;
        const auto term = [&](int k) {
          return source[first + k] * load_first(corner + k * w.column_step, height);
        };
        Vec<T> sums[kSums] = {first == 0 ? Vec<T>{} : load<Vec<T>>(result + row)};
        int k = 0;
        for (; k + kSums <= depth; k += kSums) {
          BATCHOPS_UNROLLED for (int i = 0; i < kSums; ++i) sums[i] += term(k + i);
        }
        for (; k < depth; ++k) sums[0] += term(k);
        store(result + row, (sums[0] + sums[1]) + (sums[2] + sums[3]));
      }
    }
  }
}

template <typename T>
void dot_features(std::span<const T* const> rows, std::span<const T* const> sources,
                  std::span<T* const> results, int64_t depth, int64_t source_offset,
                  int64_t result_offset) {
  const int64_t width = rows.size();
  for (T* const result : results) clear_padding(result + result_offset, width);
  for (int64_t top = 0; top < width; top += kDotRows) {
    dot_rows<T>([&](int i) { return rows[top + i] + source_offset; }, width - top, kLanes<T>,
                sources.size(), [&](int64_t j) { return sources[j] + source_offset; },
                [&](int64_t j) { return results[j] + result_offset + top; }, depth);
  }
}

#define BATCHOPS_INSTANTIATE(T)                                                    \
  template double feature_product_cost<T>(int64_t, int64_t, bool, int64_t);        \
  template void multiply_features(const FeatureProduct<T>&, int64_t, int64_t);     \
  template void dot_features(std::span<const T* const>, std::span<const T* const>, \
                             std::span<T* const>, int64_t, int64_t, int64_t);      \
  template void multiply_each(const FeatureProduct<T>&, const T*, int64_t);
BATCHOPS_INSTANTIATE(float)
BATCHOPS_INSTANTIATE(double)
template void multiply_each(const FeatureProduct<float>&, const Float16*, int64_t);
template void multiply_each(const FeatureProduct<float>&, const BFloat16*, int64_t);

}  // namespace batchops::cpu
