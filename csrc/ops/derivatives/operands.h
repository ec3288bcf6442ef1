// Presents tensors of any strides and floating dtype to the derivative kernels.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <type_traits>
#include <vector>

#include "abi/tensors.h"
#include "cpu/derivatives/halves.h"
#include "cpu/derivatives/kernels.h"
#include "cpu/derivatives/recycled.h"

namespace batchops::derivatives {

inline int64_t product_of(Ints sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) product *= size;
  return product;
}

// The type that the kernels compute in for tensors of `Stored`.
template <typename Stored>
using Computed = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

// The kernels' own name for the elements at `data`.
template <typename Stored>
auto* for_kernels(const Stored* data) {
  using Half = std::conditional_t<std::is_same_v<Stored, torch::headeronly::Half>, cpu::Float16,
                                  cpu::BFloat16>;
  return reinterpret_cast<std::conditional_t<sizeof(Stored) == 2, Half, Stored>*>(
      const_cast<Stored*>(data));
}

// Any less, and the result would be read from the cache of the thread that did not write it.
constexpr int64_t kConversionGrain = 1 << 19;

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
  if (tensor.is_contiguous()) return {columns, for_kernels(data)};
  const Ints strides = strides_of(tensor);
  std::vector<int64_t> offsets(columns);
  for (int64_t i = 0; i < columns; ++i) {
    offsets[i] = offset_of(i, shape.subspan(batch_dims), strides.subspan(batch_dims));
  }
  return {columns, {}, [=, offsets = std::move(offsets)](int64_t first, int64_t count, T* rows) {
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
  return {columns, for_kernels(data)};
}

// A new, contiguous tensor that the kernels fill all at once.
template <typename Stored, typename T = Computed<Stored>>
class WholeResult {
 public:
  explicit WholeResult(const Tensor& tensor)
      : stored_(static_cast<Stored*>(tensor.mutable_data_ptr())),
        count_(std::is_same_v<Stored, T> ? 0 : tensor.numel()),
        wide_(count_) {}

  T* data() const {
    if constexpr (std::is_same_v<Stored, T>) {
      return stored_;
    } else {
      return wide_.data();
    }
  }

  void finish() const {
    cpu::parallel_for(count_, kConversionGrain, [&](int64_t begin, int64_t end) {
      if constexpr (!std::is_same_v<Stored, T>) {
        cpu::convert(&wide_[begin], for_kernels(stored_) + begin, end - begin);
      }
    });
  }

 private:
  Stored* stored_;
  int64_t count_;  // of the entries to convert
  cpu::Recycled<float> wide_;
};

// Half types are converted into `converted`, which must outlive the result.
template <typename Stored, typename T = Computed<Stored>>
cpu::Weights<T> weights_of(const Tensor& tensor, std::vector<cpu::Recycled<float>>& converted) {
  const Ints shape = shape_of(tensor), strides = strides_of(tensor);
  const auto* data = static_cast<const Stored*>(tensor.const_data_ptr());
  // No program can read a parameter of another rank, but its gradient must be cleared.
  if (shape.size() != 1 && shape.size() != 2) return {nullptr, product_of(shape), 1};
  const int64_t rows = shape[0], columns = shape.size() == 2 ? shape[1] : 1;
  if constexpr (std::is_same_v<Stored, T>) {
    return {data, rows, columns, strides[0], strides.back()};
  } else {
    T* const copy = converted.emplace_back(rows * columns).data();
    const bool by_columns = strides[0] == 1 && strides.back() == rows;
    if (by_columns || tensor.is_contiguous()) {
      cpu::parallel_for(rows * columns, kConversionGrain, [&](int64_t begin, int64_t end) {
        cpu::convert(for_kernels(data) + begin, copy + begin, end - begin);
      });
      return {copy, rows, columns, by_columns ? 1 : columns, by_columns ? rows : 1};
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        copy[i * columns + j] = data[i * strides[0] + j * strides.back()];
      }
    }
    return {copy, rows, columns, columns, 1};
  }
}

}  // namespace batchops::derivatives
