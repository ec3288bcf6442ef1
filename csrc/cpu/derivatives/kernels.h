// Runs a plan over a batch on the CPU. T is float or double.
#pragma once

#include <cstdint>
#include <functional>
#include <type_traits>
#include <variant>
#include <vector>

#include "cpu/derivatives/halves.h"
#include "plan/derivatives/plan.h"

namespace batchops::cpu {

// An array of T, or of a half type that is computed in it.
template <typename T>
using Dense = std::conditional_t<std::is_same_v<T, float>,
                                 std::variant<float*, Float16*, BFloat16*>, std::variant<T*>>;

// A tensor with one row for each sample. The kernels use a dense one in place. Any other is only
// read, and `copy` moves a few of its rows at a time to an array.
template <typename T>
struct Rows {
  int64_t columns = 0;
  Dense<T> dense{};
  std::function<void(int64_t first, int64_t count, T* rows)> copy{};
};

// A parameter. One with a single dim is a column.
template <typename T>
struct Weights {
  const T* data = nullptr;
  int64_t rows = 0, columns = 0;
  int64_t row_step = 0, column_step = 0;

  Weights transpose() const { return {data, columns, rows, column_step, row_step}; }

  Weights rows_from(int64_t first, int64_t count) const {
    return {data + first * row_step, count, columns, row_step, column_step};
  }
};

template <typename T>
struct Batch {
  int64_t samples = 0;
  std::vector<Rows<T>> loads, stores;  // one for each of the plan's tables
  std::vector<Weights<T>> parameters;
  std::vector<Rows<T>> own_matrices{};  // none, or [outputs, *shape] for each parameter
  bool converted_parameters = false;    // whether this call has just written them
};

// Writes the outer products, summed over the batch, to `gradients`, which is empty or holds a dense
// array or null for each parameter. The order of that sum depends only on the shapes and the thread
// count.
template <typename T>
void run_plan(const derivatives::Plan& plan, Batch<T> batch, std::vector<T*> gradients);

// Writes the outer products of each sample. `batch.stores[i]` has rows of [outputs, *shape] for
// parameter `chosen[i]`.
template <typename T>
void run_parameter_jacobian(const derivatives::Plan& plan, const Batch<T>& batch, Ints chosen,
                            int64_t outputs);

}  // namespace batchops::cpu
