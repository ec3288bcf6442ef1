// `str` arguments. Ops take them as handles, because torch's own conversion to std::string leaks a
// copy on every call (in the headers of 2.11 to 2.13).
#pragma once

#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

#include <memory>
#include <string_view>

namespace batchops {

class Text {
 public:
  explicit Text(StringHandle handle) : handle_(handle, torch_delete_string) {}

  std::string_view view() const {
    const char* data;
    size_t length;
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle_.get(), &data));
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle_.get(), &length));
    return {data, length};
  }

 private:
  std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle_;
};

}  // namespace batchops
