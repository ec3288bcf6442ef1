#include "entry.cuh"
#include "gpu/randperm.h"

namespace batchops::gpu {
namespace {

// The launch leaves out the shared memory for sorting unless it sorts.
BATCHOPS_KERNEL randperm_kernel(char* out, const int64_t* keys, const int64_t* lengths,
                                const __grid_constant__ RandpermParams params) {
  SortingRowTile* tile = shared_memory<SortingRowTile>();
  randperm(out, keys, lengths, params, tile->rows.words, tile->entries, position());
}

const bool registered = register_kernel("randperm", randperm_kernel);

}  // namespace
}  // namespace batchops::gpu
