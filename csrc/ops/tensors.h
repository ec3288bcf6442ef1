// Between torch's stable tensors and the plain descriptions in csrc/plan.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "plan/strided.h"

namespace batchops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Refuses anything but a dense CPU tensor. The result lives no longer than `tensor` and `name`.
Strided describe(const Tensor& tensor, std::string_view name);

// torch's number for the dtype. Unlike ScalarType, it exists for dtypes newer than this build.
int32_t dtype_code(const Tensor& tensor);

// Refuses a dtype that is not an integer.
IntegerType integer_type(int32_t dtype, std::string_view name);

// A contiguous CPU tensor.
Tensor allocate(Ints shape, int32_t dtype);

// A contiguous copy, converted as copy_ converts.
Tensor copy_of(const Tensor& tensor, int32_t dtype);

// Raises the version counter, so that a backward pass that saved the old values fails. Refuses a
// tensor whose gradient a write would falsify.
void announce_write(const Tensor& tensor, std::string_view name);

}  // namespace batchops
