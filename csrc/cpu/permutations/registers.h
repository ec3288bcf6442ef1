// With AVX-512, a short line of words is held in registers and permuted there.
#pragma once

#include "cpu/permutations/tile.h"

namespace batchops::cpu {

bool fits_registers(int64_t n, Axis entries, Cell cell);

// Does what gather_tile does, for a tile that fits.
void gather_in_registers(const Tile& tile, TileIndices<uint32_t> indices);

}  // namespace batchops::cpu
