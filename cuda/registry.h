// The CUDA kernels, by name.
#pragma once

#include <map>
#include <string>

namespace batchops::gpu {

struct Kernel {
  const void* address;  // for cudaLaunchKernel
  size_t buffers, param_bytes;
};

inline std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> by_name;
  return by_name;
}

}  // namespace batchops::gpu
