// The pieces that kernel parameters are built from. Parameters hold only int64_t, because Metal
// receives them as a list of Python ints, and fill at most kMostParamBytes.
#pragma once

#include "core/portable.h"

namespace batchops {
namespace gpu {

BATCHOPS_CONSTANT int kMostParamBytes = 4096;
BATCHOPS_CONSTANT int kMostMetalSharedBytes = 32768;
BATCHOPS_CONSTANT int kMostCudaSharedBytes = 65536;  // of sm_75

// Enough to fill the largest GPUs many times over. Kernels loop over any work beyond it.
BATCHOPS_CONSTANT int kMostBlocks = 4096;
BATCHOPS_CONSTANT int kBlockThreads = 256;

// Divides any value below 2^63 with one multiplication (Granlund and Montgomery).
struct Divisor {
  int64_t value, magic, shift;
};

// One loop over two buffers, with its steps in bytes.
struct Loop {
  Divisor size;
  int64_t dst, src;
};

struct LoopRange {
  int64_t begin, end;
};

}  // namespace gpu
}  // namespace batchops
