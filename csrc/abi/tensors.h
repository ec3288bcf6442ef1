// Between torch's stable tensors and the plain descriptions in csrc/plan.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "abi/platform.h"
#include "plan/strided.h"

namespace batchops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

struct Device {
  int32_t type = aoti_torch_device_type_cpu(), index = 0;

  bool operator==(const Device&) const = default;
};

inline Ints shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

inline Ints strides_of(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return {strides.data(), strides.size()};
}

Device device_of(const Tensor& tensor);

void require_same_device(const Tensor& a, std::string_view a_name, const Tensor& b,
                         std::string_view b_name);

// Refuses anything but a dense tensor on a device that has kernels. The result lives no longer than
// `tensor` and `name`.
Strided describe(const Tensor& tensor, std::string_view name);

// torch's number for the dtype. Unlike ScalarType, it exists for dtypes newer than this build.
int32_t dtype_code(const Tensor& tensor);

// Refuses a dtype that is not an integer.
IntegerType integer_type(int32_t dtype, std::string_view name);

// A contiguous tensor.
Tensor allocate(Ints shape, int32_t dtype, Device device = {});

// Of the dtype and device of `tensor`, and channels-last if that is, or else contiguous.
Tensor allocate_like(const Tensor& tensor, Ints shape);

// For the new results of one call, which may be large together if not each by itself.
void prefer_huge_pages(std::span<const Tensor> results);

// A view of `base` that starts `offset` elements after it.
Tensor view_of(const Tensor& base, Ints shape, Ints strides, int64_t offset);

// A contiguous view of the start of `base`.
Tensor contiguous_view_of(const Tensor& base, Ints shape);

void set_to_zero(const Tensor& tensor);

// copy_, with no gradient.
void copy_into(const Tensor& dst, const Tensor& src);

// A contiguous copy on the CPU, which waits for the device.
Tensor copy_to_cpu(const Tensor& tensor);

// A contiguous copy, converted as copy_ converts.
Tensor copy_of(const Tensor& tensor, int32_t dtype);

// The tensor itself if it is contiguous and of that dtype, or else a copy.
Tensor contiguous_as(const Tensor& tensor, int32_t dtype);

// Raises the version counter, so that a backward pass that saved the old values fails.
void announce_write(const Tensor& tensor, std::string_view name);

}  // namespace batchops
