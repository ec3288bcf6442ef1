#include "ops/gpu/derivatives/bindings.h"

namespace batchops::gpu {

Bindings::Bindings(const Tensor& first)
    : is_metal_(platform_of(first) == Platform::kMetal), buffers_{first} {
  if (first.numel() == 0) buffers_[0] = allocate({}, dtype_code(first), device_of(first));
}

Address Bindings::add(const Tensor& tensor) {
  if (tensor.get() == buffers_[0].get() || tensor.numel() == 0) return {0, 0};
  buffers_.push_back(tensor);
  if (is_metal_) return {std::ssize(buffers_) - 1, 0};
  return {0, reinterpret_cast<intptr_t>(tensor.data_ptr()) -
                 reinterpret_cast<intptr_t>(buffers_[0].data_ptr())};
}

std::vector<Address> Bindings::add_all(std::span<Tensor> tensors, size_t first_result,
                                       size_t spare) {
  std::vector<Address> addresses;
  size_t i = 0;
  for (; i < tensors.size() && !(is_metal_ && buffers_.size() + spare + 1 == kMetalBuffers); ++i) {
    addresses.push_back(add(tensors[i]));
  }
  if (i == tensors.size()) return addresses;

  int64_t length = 0, used = 0;
  for (const Tensor& tensor : tensors.subspan(i)) length += tensor.numel();
  const Tensor pool = allocate({&length, 1}, dtype_code(tensors[i]), device_of(tensors[i]));
  const int64_t buffer = add(pool).buffer;
  for (; i < tensors.size(); used += tensors[i++].numel()) {
    const Ints shape = shape_of(tensors[i]);
    std::vector<int64_t> strides(shape.size(), 1);
    for (size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * shape[dim];
    const Tensor stand_in = view_of(pool, shape, strides, used);
    if (i < first_result) {
      copy_into(stand_in, tensors[i]);
    } else {
      results_and_stand_ins_.emplace_back(tensors[i], stand_in);
    }
    tensors[i] = stand_in;
    addresses.push_back({buffer, used * static_cast<int64_t>(pool.element_size())});
  }
  return addresses;
}

void Bindings::copy_results_out() const {
  for (const auto& [result, stand_in] : results_and_stand_ins_) copy_into(result, stand_in);
}

std::vector<Tensor> Bindings::buffers() const {
  std::vector<Tensor> all = buffers_;
  if (is_metal_) all.resize(kMetalBuffers, buffers_[0]);
  return all;
}

}  // namespace batchops::gpu
