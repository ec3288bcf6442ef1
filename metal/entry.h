// What every Metal entry point shares. A kernel takes its buffers and then one struct of
// parameters. Its name is the one that csrc/ops/gpu launches, and starts with its file's stem.
#pragma once

#include "gpu/dialect.h"

#define BATCHOPS_KERNEL [[max_total_threads_per_threadgroup(256)]] kernel void
static_assert(batchops::gpu::kBlockThreads == 256, "BATCHOPS_KERNEL states the block size");

// The last parameters of a kernel, and the Position that they make.
#define BATCHOPS_POSITION_PARAMETERS                                                          \
  uint index [[thread_position_in_threadgroup]], uint block [[threadgroup_position_in_grid]], \
      uint blocks [[threadgroups_per_grid]]
#define BATCHOPS_POSITION \
  batchops::gpu::Position { index, block, blocks }

// Calls define(bytes, Unit) for each size of unit.
#define BATCHOPS_FOR_UNITS(define) \
  define(1, uchar) define(2, ushort) define(4, uint) define(8, ulong) define(16, uint4)
