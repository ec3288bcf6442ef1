#include "abi/tensors.h"

#include "cpu/runtime.h"

namespace batchops {
namespace {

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

bool copy_without_gradient(const Tensor& dst, const Tensor& src) {
  const bool grad_mode = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  const bool copied = aoti_torch_copy_(dst.get(), src.get(), 0) == AOTI_TORCH_SUCCESS;
  aoti_torch_grad_mode_set_enabled(grad_mode);
  return copied;
}

std::string device_name(Device device) {
  if (device == Device{}) return "cpu";
  return (device.type == aoti_torch_device_type_cuda() ? "cuda:" : "mps:") +
         std::to_string(device.index);
}

std::vector<int64_t> dense_strides(Ints shape, bool channels_last) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  const auto place = [&](size_t dim) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  };
  if (channels_last) place(1);
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (!channels_last || dim != 1) place(dim);
  }
  return strides;
}

Tensor allocate_dense(Ints shape, int32_t dtype, Device device, bool channels_last) {
  checked_product(shape, "the result's shape");
  const std::vector<int64_t> strides = dense_strides(shape, channels_last);
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, device.type,
                               device.index, &handle) != AOTI_TORCH_SUCCESS) {
    std::ostringstream message;
    message << "cannot allocate memory for a tensor of shape " << shape << " on "
            << device_name(device);
    throw std::runtime_error(message.str());
  }
  Tensor tensor(handle);
  prefer_huge_pages({&tensor, 1});
  return tensor;
}

Tensor copy_as(const Tensor& tensor, int32_t dtype, Device device) {
  Tensor copy = allocate(shape_of(tensor), dtype, device);
  copy_into(copy, tensor);
  return copy;
}

}  // namespace

Device device_of(const Tensor& tensor) {
  return {query(aoti_torch_get_device_type, tensor),
          std::max(query(aoti_torch_get_device_index, tensor), 0)};
}

void require_same_device(const Tensor& a, std::string_view a_name, const Tensor& b,
                         std::string_view b_name) {
  if (device_of(a) == device_of(b)) return;
  refuse("all tensors must be on one device, but ", a_name, " is on ", device_name(device_of(a)),
         " and ", b_name, " is on ", device_name(device_of(b)));
}

int32_t dtype_code(const Tensor& tensor) { return query(aoti_torch_get_dtype, tensor); }

Strided describe(const Tensor& tensor, std::string_view name) {
  require(query(aoti_torch_get_layout, tensor) == aoti_torch_layout_strided(), name,
          " must be a dense tensor, not a sparse one");
  const std::optional<Platform> platform = find_platform(tensor);
  require(platform.has_value(), name, " must be on the CPU, a CUDA GPU or an Apple GPU");
  const int32_t dtype = dtype_code(tensor);
  require(!is_quantized(dtype), name, " must not be quantized");
  const size_t rank = tensor.dim();
  Strided strided{name,
                  static_cast<char*>(tensor.data_ptr()),
                  {query(aoti_torch_get_sizes, tensor), rank},
                  {query(aoti_torch_get_strides, tensor), rank},
                  static_cast<int64_t>(aoti_torch_dtype_element_size(dtype))};
  // Sharding wrappers free a tensor's storage and leave its shape.
  require(tensor.numel() == 0 ||
              tensor.storage_offset() * strided.element_bytes + span_bytes(strided) <=
                  query(aoti_torch_get_storage_size, tensor),
          name, " has no memory behind it; its storage was freed or is held elsewhere");
  if (platform == Platform::kMetal && strided.data) {
    strided.buffer = strided.data - tensor.storage_offset() * strided.element_bytes;
  }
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

Tensor allocate(Ints shape, int32_t dtype, Device device) {
  return allocate_dense(shape, dtype, device, false);
}

Tensor allocate_like(const Tensor& tensor, Ints shape) {
  const int64_t rank = tensor.dim();
  const bool channels_last = (rank == 4 || rank == 5) && shape.size() >= 4 && tensor.size(1) > 1 &&
                             tensor.stride(1) == 1 && tensor.stride(rank - 1) > 1;
  return allocate_dense(shape, dtype_code(tensor), device_of(tensor), channels_last);
}

void prefer_huge_pages(std::span<const Tensor> results) {
  const auto bytes_of = [](const Tensor& each) { return query(aoti_torch_get_storage_size, each); };
  int64_t total = 0;
  for (const Tensor& each : results) total += bytes_of(each);
  if (total < cpu::kLeastPagedTotal) return;
  for (const Tensor& each : results) {
    if (device_of(each) == Device{}) cpu::prefer_huge_pages(each.data_ptr(), bytes_of(each));
  }
}

Tensor view_of(const Tensor& base, Ints shape, Ints strides, int64_t offset) {
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(base.get(), shape.size(), shape.data(),
                                                        strides.data(), offset, &view));
  return Tensor(view);
}

Tensor contiguous_view_of(const Tensor& base, Ints shape) {
  return view_of(base, shape, dense_strides(shape, false), 0);
}

void set_to_zero(const Tensor& tensor) { TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(tensor.get())); }

void copy_into(const Tensor& dst, const Tensor& src) {
  if (copy_without_gradient(dst, src)) return;
  throw std::runtime_error(std::string("cannot copy ") + toString(ScalarType(dtype_code(src))) +
                           " on " + device_name(device_of(src)) + " to " +
                           toString(ScalarType(dtype_code(dst))) + " on " +
                           device_name(device_of(dst)));
}

Tensor copy_to_cpu(const Tensor& tensor) { return copy_as(tensor, dtype_code(tensor), {}); }

Tensor copy_of(const Tensor& tensor, int32_t dtype) {
  return copy_as(tensor, dtype, device_of(tensor));
}

Tensor contiguous_as(const Tensor& tensor, int32_t dtype) {
  return dtype_code(tensor) == dtype && tensor.is_contiguous() ? tensor : copy_of(tensor, dtype);
}

void announce_write(const Tensor& tensor, std::string_view name) {
  // The stable ABI has no call for the counter. A copy onto itself moves nothing and raises it.
  require(copy_without_gradient(tensor, tensor), name,
          " cannot be written: it was made under inference_mode, which has ended");
}

}  // namespace batchops
