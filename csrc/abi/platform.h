// Which kernels serve a tensor.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

namespace batchops {

enum class Platform { kCpu, kCuda, kMetal };

// Empty for a device that has no kernels.
std::optional<Platform> find_platform(const torch::stable::Tensor& tensor);

// These two are for a tensor that describe() has accepted.
inline Platform platform_of(const torch::stable::Tensor& tensor) {
  return find_platform(tensor).value();
}

inline bool is_on_gpu(const torch::stable::Tensor& tensor) {
  return platform_of(tensor) != Platform::kCpu;
}

}  // namespace batchops
