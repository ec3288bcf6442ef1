#include "entry.h"
#include "gpu/masking.h"

namespace gpu = batchops::gpu;

BATCHOPS_KERNEL masking(device int64_t* inputs, device int64_t* labels, const device int64_t* ids,
                        const device int64_t* keys, const device uint8_t* protected_mask,
                        const device int64_t* protected_ids, constant gpu::MaskingParams& params,
                        BATCHOPS_POSITION_PARAMETERS) {
  gpu::mask_tokens(inputs, labels, ids, keys, protected_mask, protected_ids, params,
                   BATCHOPS_POSITION);
}
