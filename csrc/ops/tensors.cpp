#include "ops/tensors.h"

#include "cpu/runtime.h"

namespace batchops {
namespace {

namespace abi = torch::stable::detail;

template <typename Value>
Value query(AOTITorchError (*getter)(AtenTensorHandle, Value*), const Tensor& tensor) {
  Value value;
  TORCH_ERROR_CODE_CHECK(getter(tensor.get(), &value));
  return value;
}

bool is_quantized(int32_t dtype) {
  using enum ScalarType;
  for (const ScalarType quantized : {QInt8, QUInt8, QInt32, QUInt4x2, QUInt2x4}) {
    if (dtype == static_cast<int32_t>(quantized)) return true;
  }
  return false;
}

bool is_leaf(const Tensor& tensor) {
  StableIValue stack[] = {abi::from(tensor)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::is_leaf", "", stack, TORCH_ABI_VERSION));
  return abi::to<bool>(stack[0]);
}

bool copy_without_gradient(const Tensor& dst, const Tensor& src) {
  const bool grad_mode = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const bool copied = aoti_torch_copy_(dst.get(), src.get(), 0) == AOTI_TORCH_SUCCESS;
  aoti_torch_grad_mode_set_enabled(grad_mode);
  return copied;
}

}  // namespace

int32_t dtype_code(const Tensor& tensor) { return query(aoti_torch_get_dtype, tensor); }

Strided describe(const Tensor& tensor, std::string_view name) {
  require(query(aoti_torch_get_layout, tensor) == aoti_torch_layout_strided(), name,
          " must be a dense tensor, not a sparse one");
  require(tensor.is_cpu(), name, " is not on the CPU, the only device this build has kernels for");
  const int32_t dtype = dtype_code(tensor);
  require(!is_quantized(dtype), name, " must not be quantized");
  const size_t rank = tensor.dim();
  const Strided strided{name,
                        static_cast<char*>(tensor.data_ptr()),
                        {query(aoti_torch_get_sizes, tensor), rank},
                        {query(aoti_torch_get_strides, tensor), rank},
                        static_cast<int64_t>(aoti_torch_dtype_element_size(dtype))};
  // Sharding wrappers free a tensor's storage and leave its shape.
  require(tensor.numel() == 0 ||
              tensor.storage_offset() * strided.element_bytes + span_bytes(strided) <=
                  query(aoti_torch_get_storage_size, tensor),
          name, " has no memory behind it; its storage was freed or is held elsewhere");
  return strided;
}

IntegerType integer_type(int32_t dtype, std::string_view name) {
  if (dtype == aoti_torch_dtype_int64()) return IntegerType::kInt64;
  if (dtype == aoti_torch_dtype_int32()) return IntegerType::kInt32;
  if (dtype == aoti_torch_dtype_int16()) return IntegerType::kInt16;
  if (dtype == aoti_torch_dtype_int8()) return IntegerType::kInt8;
  if (dtype == aoti_torch_dtype_uint64()) return IntegerType::kUInt64;
  if (dtype == aoti_torch_dtype_uint32()) return IntegerType::kUInt32;
  if (dtype == aoti_torch_dtype_uint16()) return IntegerType::kUInt16;
  if (dtype == aoti_torch_dtype_uint8()) return IntegerType::kUInt8;
  refuse(name, " must be of an integer type, but is ", toString(static_cast<ScalarType>(dtype)));
}

Tensor allocate(Ints shape, int32_t dtype) {
  const int64_t count = checked_product(shape, "the result's shape");
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;) {
    strides[dim - 1] = strides[dim] * std::max<int64_t>(shape[dim], 1);
  }
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype,
                               aoti_torch_device_type_cpu(), 0, &handle) != AOTI_TORCH_SUCCESS) {
    std::ostringstream message;
    message << "cannot allocate memory for a tensor of shape " << shape;
    throw std::runtime_error(message.str());
  }
  Tensor tensor(handle);
  cpu::prefer_huge_pages(tensor.data_ptr(), count * aoti_torch_dtype_element_size(dtype));
  return tensor;
}

Tensor copy_of(const Tensor& tensor, int32_t dtype) {
  const auto sizes = tensor.sizes();
  Tensor copy = allocate({sizes.data(), sizes.size()}, dtype);
  require(copy_without_gradient(copy, tensor), "cannot convert ",
          toString(static_cast<ScalarType>(dtype_code(tensor))), " to ",
          toString(static_cast<ScalarType>(dtype)));
  return copy;
}

void announce_write(const Tensor& tensor, std::string_view name) {
  require(!aoti_torch_grad_mode_is_enabled() || is_leaf(tensor), name,
          " is the result of a differentiable operation, and this op records no gradient");
  // The stable ABI has no call for the counter. A copy onto itself moves nothing and raises it.
  require(copy_without_gradient(tensor, tensor), name,
          " cannot be written: it was made under inference_mode, which has ended");
}

}  // namespace batchops
