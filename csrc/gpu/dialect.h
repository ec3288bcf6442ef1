// What lets one kernel body compile as both CUDA and Metal.
//
// Bodies follow the rules of csrc/core, but may use pointers and references if each has an address
// space: GPU_GLOBAL, GPU_SHARED, GPU_PARAMS or BATCHOPS_THREAD.
#pragma once

#include "gpu/params.h"

#if defined(__METAL_VERSION__)
#define GPU_FUNCTION inline
#define GPU_GLOBAL device
#define GPU_SHARED threadgroup
#define GPU_PARAMS constant
#define GPU_UNROLL _Pragma("clang loop unroll(full)")
#define GPU_UNROLL_BY_4 _Pragma("clang loop unroll_count(4)")
#else
#if defined(__CUDACC__)
// With NDEBUG, <assert.h> leaves this undeclared.
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned int,
                                                  const char*) noexcept;
#endif
#include <cuda_runtime.h>
#define GPU_FUNCTION __device__ __forceinline__
#define GPU_GLOBAL
#define GPU_SHARED
#define GPU_PARAMS const
#define GPU_UNROLL _Pragma("unroll")
#define GPU_UNROLL_BY_4 _Pragma("unroll 4")
#endif

namespace batchops {
namespace gpu {

// Where a thread stands in a one-dimensional launch.
struct Position {
  uint32_t index;  // within the block
  uint32_t block, blocks;
};

#if defined(__METAL_VERSION__)

// Orders the block's accesses to shared and to global memory.
GPU_FUNCTION void block_barrier() {
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
}

GPU_FUNCTION uint64_t multiply_high(uint64_t a, uint64_t b) { return metal::mulhi(a, b); }

GPU_FUNCTION uint32_t atomic_or(GPU_GLOBAL uint32_t* word, uint32_t bits) {
  return metal::atomic_fetch_or_explicit(reinterpret_cast<GPU_GLOBAL metal::atomic_uint*>(word),
                                         bits, metal::memory_order_relaxed);
}

// Metal cannot stop a kernel, so its launchers wait for the checks instead.
#define GPU_FAIL(message)

#else

GPU_FUNCTION void block_barrier() { __syncthreads(); }

GPU_FUNCTION uint64_t multiply_high(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

GPU_FUNCTION uint32_t atomic_or(uint32_t* word, uint32_t bits) { return atomicOr(word, bits); }

// A device-side assertion, as torch's own indexing raises. Unlike assert(), NDEBUG keeps it.
#define GPU_FAIL(message) __assert_fail(message, "batchops", __LINE__, __func__)

#endif

struct Division {
  int64_t quotient, remainder;
};

GPU_FUNCTION Division divide(int64_t value, GPU_PARAMS Divisor& divisor) {
  if (divisor.value == 1) return {value, 0};
  const int64_t quotient =
      (multiply_high(uint64_t(value), uint64_t(divisor.magic)) + uint64_t(value)) >> divisor.shift;
  return {quotient, value - quotient * divisor.value};
}

GPU_FUNCTION int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

struct ByteOffsets {
  int64_t dst, src;
};

// The offsets of a position in nested loops, which run from the innermost to the outermost.
GPU_FUNCTION ByteOffsets locate(int64_t position, GPU_PARAMS Loop* loops,
                                GPU_PARAMS LoopRange& range) {
  if (range.begin == range.end) return {0, 0};
  const int outermost = int(range.end) - 1;
  int64_t dst = 0, src = 0;
  for (int i = int(range.begin); i < outermost; ++i) {
    const Division split = divide(position, loops[i].size);
    dst += split.remainder * loops[i].dst;
    src += split.remainder * loops[i].src;
    position = split.quotient;
  }
  return {dst + position * loops[outermost].dst, src + position * loops[outermost].src};
}

}  // namespace gpu
}  // namespace batchops
