// Starts a registered kernel through the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "gpu/params.h"
#include "plan/require.h"
#include "registry.h"

namespace batchops::gpu {

// Buffers past those that the kernel takes are ones that it reaches by offsets in `params`.
inline cudaError_t launch_kernel(const std::string& name, std::vector<void*> buffers, void* params,
                                 size_t param_bytes, unsigned blocks, unsigned threads,
                                 int shared_bytes, cudaStream_t stream) {
  const auto found = kernels().find(name);
  require(found != kernels().end(), "there is no CUDA kernel ", name);
  const Kernel& kernel = found->second;
  require(buffers.size() >= kernel.buffers && param_bytes == kernel.param_bytes,
          "the arguments of ", name, " do not match its signature");
  std::vector<void*> arguments;
  for (size_t i = 0; i < kernel.buffers; ++i) arguments.push_back(&buffers[i]);
  arguments.push_back(params);

  // The limit belongs to the kernel and not the launch, so all threads must set the same one.
  constexpr int kSharedBytesWithoutAsking = 48 << 10;
  if (shared_bytes > kSharedBytesWithoutAsking) {
    const cudaError_t status = cudaFuncSetAttribute(
        kernel.address, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostCudaSharedBytes);
    if (status != cudaSuccess) return status;
  }
  return cudaLaunchKernel(kernel.address, dim3(blocks), dim3(threads), arguments.data(),
                          shared_bytes, stream);
}

}  // namespace batchops::gpu
