#include "entry.cuh"
#include "gpu/permute.h"

namespace batchops::gpu {
namespace {

template <typename Unit>
BATCHOPS_KERNEL permute_kernel(char* dst, const char* src, const char* perm,
                               const __grid_constant__ PermuteParams params) {
  permute<Unit>(dst, src, perm, params, position());
}

template <typename Unit>
BATCHOPS_KERNEL stage_kernel(char* dst, const char* src,
                             const __grid_constant__ StageParams params) {
  stage<Unit>(dst, src, params, position());
}

BATCHOPS_KERNEL check_kernel(uint32_t* flags, const char* perm,
                             const __grid_constant__ CheckParams params) {
  check(flags, perm, params, position());
}

const bool registered = BATCHOPS_REGISTER_FOR_UNITS("permute", permute_kernel) &&
                        BATCHOPS_REGISTER_FOR_UNITS("permute_stage", stage_kernel) &&
                        register_kernel("permute_check", check_kernel);

}  // namespace
}  // namespace batchops::gpu
