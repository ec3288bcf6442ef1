// The CUDA runtime calls that cuda/launch.h makes, and Python's way into that file.
#include "launch.h"

namespace {

emulator::CudaKernel& kernel_at(const void* address) {
  return *static_cast<emulator::CudaKernel*>(const_cast<void*>(address));
}

}  // namespace

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  kernel_at(kernel).shared_limit = bytes;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* address, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  emulator::CudaKernel& kernel = kernel_at(address);
  batchops::require(shared_bytes <= kernel.shared_limit, "more shared memory than was asked for");
  void* call[] = {&kernel.function, arguments};
  emulator::launch(kernel.entry, call, blocks.x, threads.x, shared_bytes);
  return cudaSuccess;
}

// Returns why the launch was refused, or "".
extern "C" const char* emulator_launch_cuda(const char* name, void** buffers, size_t count,
                                            void* params, size_t param_bytes, unsigned blocks,
                                            unsigned threads, int shared_bytes) try {
  batchops::gpu::launch_kernel(name, std::vector<void*>(buffers, buffers + count), params,
                               param_bytes, blocks, threads, shared_bytes, nullptr);
  return "";
} catch (const std::exception& error) {
  static std::string message;
  return (message = error.what()).c_str();
}
