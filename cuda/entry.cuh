// What every CUDA entry point shares. A kernel takes its buffers and then one struct of
// parameters, and registers under the name that csrc/ops/gpu launches it by.
#pragma once

#include "gpu/dialect.h"
#include "registry.h"

// Asking for only two blocks a multiprocessor leaves enough registers that nothing spills.
#define BATCHOPS_KERNEL __global__ __launch_bounds__(kBlockThreads, 2) void

extern __shared__ uint4 batchops_shared_memory[];

namespace batchops::gpu {

// As many bytes as the launch asked for.
template <typename T>
GPU_FUNCTION T* shared_memory() {
  return reinterpret_cast<T*>(batchops_shared_memory);
}

GPU_FUNCTION Position position() { return {threadIdx.x, blockIdx.x, gridDim.x}; }

#if defined(__CUDACC__)  // the emulator has its own
template <typename Function>
const void* address_for_launch(Function* kernel) {
  return reinterpret_cast<const void*>(kernel);
}
#endif

template <typename... Arguments>
bool register_kernel(const char* name, void (*kernel)(Arguments...)) {
  constexpr size_t kSizes[] = {sizeof(Arguments)...}, kBuffers = sizeof...(Arguments) - 1;
  static_assert(kBuffers * sizeof(void*) + kSizes[kBuffers] <= kMostParamBytes);
  return kernels()
      .emplace(name, Kernel{address_for_launch(kernel), kBuffers, kSizes[kBuffers]})
      .second;
}

}  // namespace batchops::gpu

// Registers name<Unit> as "name_1" to "name_16", by the size of the unit.
#define BATCHOPS_REGISTER_FOR_UNITS(name, kernel)                                                  \
  (register_kernel(name "_1", kernel<uint8_t>) && register_kernel(name "_2", kernel<uint16_t>) &&  \
   register_kernel(name "_4", kernel<uint32_t>) && register_kernel(name "_8", kernel<uint64_t>) && \
   register_kernel(name "_16", kernel<uint4>))
