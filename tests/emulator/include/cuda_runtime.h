// As much of CUDA as the kernels and cuda/launch.h use.
#pragma once

#include "emulator.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __assert_fail(message, ...) emulator::fail("device-side assertion: " message)

struct dim3 {
  unsigned x;
  dim3(unsigned x) : x(x) {}
};

#define threadIdx dim3(emulator::thread_index())
#define blockIdx dim3(emulator::block_index())
#define blockDim dim3(emulator::block_size())
#define gridDim dim3(emulator::block_count())

inline void __syncthreads() { emulator::barrier(emulator::kFenceShared | emulator::kFenceGlobal); }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return emulator::multiply_high(a, b); }
inline uint32_t atomicOr(uint32_t* word, uint32_t bits) { return emulator::atomic_or(word, bits); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return emulator::shuffle(value, emulator::thread_index() % 32 ^ distance);
}

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

namespace emulator {

struct CudaKernel {
  void (*function)();
  Entry entry;  // takes the function's address ahead of its arguments
  size_t shared_limit = 48 << 10;
};

// Not checked, because it reads the launch's own memory.
template <typename Indices, typename... Arguments>
struct CudaCall;

template <size_t... I, typename... Arguments>
struct CudaCall<std::index_sequence<I...>, Arguments...> {
  __attribute__((no_sanitize("thread"))) static void run(void** call) {
    const auto function = *static_cast<void (**)(Arguments...)>(call[0]);
    function(*static_cast<Arguments*>(static_cast<void**>(call[1])[I])...);
  }
};

}  // namespace emulator

template <typename... Arguments>
const void* address_for_launch(void (*function)(Arguments...)) {
  return new emulator::CudaKernel{
      reinterpret_cast<void (*)()>(function),
      emulator::CudaCall<std::index_sequence_for<Arguments...>, Arguments...>::run};
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes);
cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t);
