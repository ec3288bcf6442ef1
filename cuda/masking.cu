#include "entry.cuh"
#include "gpu/masking.h"

namespace batchops::gpu {
namespace {

BATCHOPS_KERNEL masking_kernel(int64_t* inputs, int64_t* labels, const int64_t* ids,
                               const int64_t* keys, const uint8_t* protected_mask,
                               const int64_t* protected_ids,
                               const __grid_constant__ MaskingParams params) {
  mask_tokens(inputs, labels, ids, keys, protected_mask, protected_ids, params, position());
}

const bool registered = register_kernel("masking", masking_kernel);

}  // namespace
}  // namespace batchops::gpu
