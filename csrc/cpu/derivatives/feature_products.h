// Products whose sources and results have their features in the lanes, padded to whole vectors.
#pragma once

#include <span>

#include "cpu/derivatives/kernels.h"

namespace batchops::cpu {

template <typename T>
struct FeatureProduct {
  Weights<T> weights;
  bool transposed;  // whether a contiguous parameter has its rows, not its columns, side by side
  int64_t count;
  const T* sources;
  int64_t source_step;
  T* results;
  int64_t result_step;
};

// Roughly the time of a product, in vector multiply-adds.
template <typename T>
double feature_product_cost(int64_t rows, int64_t depth, bool transposed, int64_t count);

// Finds rows [begin, end) of each result. `begin` is a whole number of vectors.
template <typename T>
void multiply_features(const FeatureProduct<T>& product, int64_t begin, int64_t end);

// Gives each source a matrix of its own, `matrix_step` past the one before. Each has the shape and
// the steps of the product's weights, and one of those steps is 1.
template <typename T, typename Stored>
void multiply_each(const FeatureProduct<T>& product, const Stored* matrices, int64_t matrix_step);

// results[j][i] = dot(rows[i], sources[j]), with `source_offset` added to each operand's address
// and `result_offset` to each result's.
template <typename T>
void dot_features(std::span<const T* const> rows, std::span<const T* const> sources,
                  std::span<T* const> results, int64_t depth, int64_t source_offset,
                  int64_t result_offset);

}  // namespace batchops::cpu
