// The few spellings that differ between C++, CUDA and Metal.
//
// Everything in csrc/core is C++14 that all three compile unchanged: no lambdas and no
// standard library. A reference needs BATCHOPS_THREAD, and a pointer's type is a template
// parameter.
#pragma once

#if defined(__METAL_VERSION__)
#include <metal_stdlib>
#define BATCHOPS_INLINE inline
#define BATCHOPS_CONSTANT constant constexpr
#define BATCHOPS_THREAD thread
#else
#include <stdint.h>
#define BATCHOPS_CONSTANT constexpr
#define BATCHOPS_THREAD
#if defined(__CUDACC__)
#define BATCHOPS_INLINE __host__ __device__ __forceinline__
#else
#define BATCHOPS_INLINE inline __attribute__((always_inline))
#endif
#endif

// A struct argument. Metal wants the address space of every reference.
#define BATCHOPS_IN(Type) BATCHOPS_THREAD const Type&

#if defined(__clang__) || defined(__CUDACC__) || defined(__METAL_VERSION__)
#define BATCHOPS_UNROLL_BY_4  // these unroll without being asked
#else
#define BATCHOPS_UNROLL_BY_4 _Pragma("GCC unroll 4")
#endif

namespace batchops {

BATCHOPS_INLINE uint32_t lesser(uint32_t a, uint32_t b) { return a < b ? a : b; }

}  // namespace batchops
