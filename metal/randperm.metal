#include "entry.h"
#include "gpu/randperm.h"

namespace gpu = batchops::gpu;

BATCHOPS_KERNEL randperm(device char* out, const device int64_t* keys,
                         const device int64_t* lengths, constant gpu::RandpermParams& params,
                         BATCHOPS_POSITION_PARAMETERS) {
  threadgroup uint32_t tile[gpu::kRowTileWords];
  threadgroup int64_t unsorted[gpu::kMostSortedEntries];
  gpu::randperm(out, keys, lengths, params, tile, unsorted, BATCHOPS_POSITION);
}
