#include "entry.h"
#include "gpu/permute.h"

namespace gpu = batchops::gpu;

BATCHOPS_KERNEL permute_check(device uint32_t* flags, const device char* perm,
                              constant gpu::CheckParams& params, BATCHOPS_POSITION_PARAMETERS) {
  gpu::check(flags, perm, params, BATCHOPS_POSITION);
}

#define PERMUTE(bytes, Unit)                                                                    \
  BATCHOPS_KERNEL permute_##bytes(device char* dst, const device char* src,                     \
                                  const device char* perm, constant gpu::PermuteParams& params, \
                                  BATCHOPS_POSITION_PARAMETERS) {                               \
    gpu::permute<Unit>(dst, src, perm, params, BATCHOPS_POSITION);                              \
  }                                                                                             \
  BATCHOPS_KERNEL permute_stage_##bytes(device char* dst, const device char* src,               \
                                        constant gpu::StageParams& params,                      \
                                        BATCHOPS_POSITION_PARAMETERS) {                         \
    gpu::stage<Unit>(dst, src, params, BATCHOPS_POSITION);                                      \
  }

BATCHOPS_FOR_UNITS(PERMUTE)
