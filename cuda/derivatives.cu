#include "entry.cuh"
#include "gpu/derivatives.h"

namespace batchops::gpu {
namespace {

// Shared memory seldom has room for more than four blocks a multiprocessor.
#define BATCHOPS_TILE_KERNEL __global__ __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 4 : 2) void

template <typename T>
BATCHOPS_TILE_KERNEL on_chip_kernel(char* first, const __grid_constant__ TileParams params) {
  run_on_chip({{first}}, params, shared_memory<Quad<T>>(), position());
}

template <typename T>
BATCHOPS_TILE_KERNEL off_chip_kernel(char* first, const __grid_constant__ TileParams params) {
  run_off_chip({{first}}, params, shared_memory<Quad<T>>(), position());
}

template <typename T>
BATCHOPS_KERNEL total_kernel(char* first, const __grid_constant__ TotalParams params) {
  add_partial_sums({{first}}, params, shared_memory<T>(), position());
}

BATCHOPS_KERNEL spill_kernel(uint32_t* words, const __grid_constant__ SpillParams params) {
  spill_words(words, params, position());
}

const bool registered = register_kernel("derivatives_on_chip_4", on_chip_kernel<float>) &&
                        register_kernel("derivatives_on_chip_8", on_chip_kernel<double>) &&
                        register_kernel("derivatives_off_chip_4", off_chip_kernel<float>) &&
                        register_kernel("derivatives_off_chip_8", off_chip_kernel<double>) &&
                        register_kernel("derivatives_total_4", total_kernel<float>) &&
                        register_kernel("derivatives_total_8", total_kernel<double>) &&
                        register_kernel("derivatives_spill", spill_kernel);

}  // namespace
}  // namespace batchops::gpu
