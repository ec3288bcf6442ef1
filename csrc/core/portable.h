// The few spellings that differ between C++, CUDA and Metal.
//
// Everything in csrc/core is C++14 that all three compile unchanged: values in, values out, no
// pointers, lambdas or standard library. A reference needs BATCHOPS_THREAD.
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
