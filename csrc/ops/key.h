// The `key` argument of the random ops, each of which is a pure function of it.
#pragma once

#include "ops/tensors.h"

namespace batchops {

// A private copy, so that the op may overwrite the memory that the key came from.
class Keys {
 public:
  explicit Keys(const Tensor& key) : view_(describe(key, "key")) {
    require(dtype_code(key) == aoti_torch_dtype_int64(), "key must be an int64 tensor");
    if (view_.rank() == 0) {
      single_ = *reinterpret_cast<const int64_t*>(view_.data);
      view_.data = reinterpret_cast<char*>(&single_);
    } else {
      several_ = copy_of(key, dtype_code(key));
      view_ = describe(*several_, "key");
    }
  }

  Keys(const Keys&) = delete;

  const Strided& view() const { return view_; }

 private:
  Strided view_;
  int64_t single_ = 0;
  std::optional<Tensor> several_;
};

}  // namespace batchops
