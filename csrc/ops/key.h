// The `key` argument of the random ops, each of which is a pure function of it.
#pragma once

#include "abi/tensors.h"
#include "plan/randperm.h"

namespace batchops {

class Keys {
 public:
  explicit Keys(const Tensor& key) : tensor_(key), view_(describe(key, "key")) {
    require(dtype_code(key) == aoti_torch_dtype_int64(), "key must be an int64 tensor");
    if (key.is_contiguous()) return;
    tensor_ = copy_of(key, dtype_code(key));
    view_ = describe(tensor_, "key");
  }

  // Refuses a tensor that an op could not use with these keys.
  void require_usable_with(const Tensor& other, const Strided& view, bool written) const {
    require_same_device(other, view.name, tensor_, "key");
    require(!written || !may_overlap(view, view_), "key must not share memory with ", view.name);
  }

  Stream stream(Ints batch, int64_t row_offset, bool inverse) const {
    return plan_stream(view_, batch, row_offset, inverse);
  }

  const Tensor& tensor() const { return tensor_; }

 private:
  Tensor tensor_;
  Strided view_;
};

}  // namespace batchops
