// Presents tensors of any strides and floating dtype to the derivative kernels.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <type_traits>
#include <vector>

#include "cpu/derivatives/kernels.h"
#include "ops/tensors.h"

namespace batchops::derivatives {

inline Ints shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

inline Ints strides_of(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return {strides.data(), strides.size()};
}

inline int64_t product_of(Ints sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) product *= size;
  return product;
}

// The type that the kernels compute in for tensors of `Stored`.
template <typename Stored>
using Computed = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// Calls body(Stored{}) with the element type of `dtype`.
template <typename Body>
auto with_element_type(ScalarType dtype, const Body& body) {
  if (dtype == ScalarType::Float) return body(float{});
  if (dtype == ScalarType::Double) return body(double{});
  if (dtype == ScalarType::Half) return body(torch::headeronly::Half{});
  require(dtype == ScalarType::BFloat16,
          "inputs must be float16, bfloat16, float32 or float64, but are ", toString(dtype));
  return body(torch::headeronly::BFloat16{});
}

// Where the element with this row-major index lies.
inline int64_t offset_of(int64_t index, Ints shape, Ints strides) {
  int64_t offset = 0;
  for (size_t dim = shape.size(); dim-- > 1; index /= shape[dim]) {
    offset += index % shape[dim] * strides[dim];
  }
  return shape.empty() ? 0 : offset + index * strides[0];
}

// A tensor whose first `batch_dims` dims count samples. It is never copied whole.
template <typename Stored, typename T = Computed<Stored>>
cpu::Rows<T> rows_to_read(const Tensor& tensor, size_t batch_dims) {
  const Ints shape = shape_of(tensor);
  const auto* data = static_cast<const Stored*>(tensor.const_data_ptr());
  const int64_t columns = product_of(shape.subspan(batch_dims));
  if constexpr (std::is_same_v<Stored, T>) {
    if (tensor.is_contiguous()) return {columns, const_cast<T*>(data)};
  }
  const Ints strides = strides_of(tensor);
  std::vector<int64_t> offsets(columns);
  for (int64_t i = 0; i < columns; ++i) {
    offsets[i] = offset_of(i, shape.subspan(batch_dims), strides.subspan(batch_dims));
  }
  return {columns, nullptr,
          [=, offsets = std::move(offsets)](int64_t first, int64_t count, T* rows) {
            for (int64_t sample = first; sample < first + count; ++sample) {
              const Stored* row = data + offset_of(sample, shape.first(batch_dims), strides);
              for (const int64_t offset : offsets) *rows++ = T(row[offset]);
            }
          }};
}

// A new, contiguous tensor.
template <typename Stored, typename T = Computed<Stored>>
cpu::Rows<T> rows_to_write(const Tensor& tensor, size_t batch_dims) {
  auto* data = static_cast<Stored*>(tensor.mutable_data_ptr());
  const int64_t columns = product_of(shape_of(tensor).subspan(batch_dims));
  if constexpr (std::is_same_v<Stored, T>) {
    return {columns, data};
  } else {
    return {columns, nullptr, [=](int64_t first, int64_t count, T* rows) {
              std::copy_n(rows, count * columns, data + first * columns);
            }};
  }
}

// Half types are converted into `converted`, which must outlive the result.
template <typename Stored, typename T = Computed<Stored>>
cpu::Weights<T> weights_of(const Tensor& tensor, std::vector<std::vector<T>>& converted) {
  const Ints shape = shape_of(tensor), strides = strides_of(tensor);
  // No program can read a parameter of another rank.
  if (shape.size() != 1 && shape.size() != 2) return {};
  const auto* data = static_cast<const Stored*>(tensor.const_data_ptr());
  const int64_t rows = shape[0], columns = shape.size() == 2 ? shape[1] : 1;
  if constexpr (std::is_same_v<Stored, T>) {
    return {data, rows, columns, strides[0], strides.back()};
  } else {
    T* const copy = converted.emplace_back(rows * columns).data();
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        copy[i * columns + j] = data[i * strides[0] + j * strides.back()];
      }
    }
    return {copy, rows, columns, columns, 1};
  }
}

}  // namespace batchops::derivatives
