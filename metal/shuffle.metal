#include "entry.h"
#include "gpu/shuffle.h"

namespace gpu = batchops::gpu;

#define SHUFFLE(bytes, Unit)                                                                       \
  BATCHOPS_KERNEL shuffle_##bytes(device char* dst, const device char* src,                        \
                                  const device int64_t* keys, constant gpu::ShuffleParams& params, \
                                  BATCHOPS_POSITION_PARAMETERS) {                                  \
    threadgroup uint32_t tile[gpu::kRowTileWords];                                                 \
    gpu::shuffle<Unit>(dst, src, keys, params, tile, BATCHOPS_POSITION);                           \
  }

BATCHOPS_FOR_UNITS(SHUFFLE)
