#include "entry.cuh"
#include "gpu/shuffle.h"

namespace batchops::gpu {
namespace {

template <typename Unit>
BATCHOPS_KERNEL shuffle_kernel(char* dst, const char* src, const int64_t* keys,
                               const __grid_constant__ ShuffleParams params) {
  shuffle<Unit>(dst, src, keys, params, shared_memory<RowTile>()->words, position());
}

const bool registered = BATCHOPS_REGISTER_FOR_UNITS("shuffle", shuffle_kernel);

}  // namespace
}  // namespace batchops::gpu
