// One thread's view of a tile of samples, and of the commands that it runs on them.
#pragma once

#include "gpu/reals.h"

namespace batchops {
namespace gpu {

#if defined(__METAL_VERSION__)
BATCHOPS_CONSTANT int kBoundBuffers = kMetalBuffers;
#else
BATCHOPS_CONSTANT int kBoundBuffers = 1;
#endif

struct Buffers {
  GPU_GLOBAL char* each[kBoundBuffers];
};

GPU_FUNCTION GPU_GLOBAL char* resolve(BATCHOPS_IN(Buffers) buffers, int64_t buffer,
                                      int64_t offset) {
  return buffers.each[kBoundBuffers == 1 ? 0 : buffer] + offset;
}

// `Pointer` leads to quads of T, in shared or in global memory.
template <typename T, typename Pointer>
struct Tile {
  using Real = T;
  using Quads = Pointer;

  GPU_PARAMS TileParams* params;
  BATCHOPS_THREAD const Buffers* buffers;
  const GPU_GLOBAL uint32_t* spilled;
  GPU_SHARED Quad<T>* panel;
  Pointer quads;
  uint32_t quad_step, row_step, quad_shift;
  uint32_t index, block;
  int64_t first_sample;
  uint32_t samples;  // those of the batch; any other lanes repeat the last of them
  bool is_first;     // of this block's tiles
};

// A position in the words.
using Cursor = BATCHOPS_THREAD uint32_t&;

template <typename Tile>
GPU_FUNCTION uint32_t word_at(BATCHOPS_IN(Tile) tile, uint32_t position) {
  return tile.params->is_spilled ? tile.spilled[position] : tile.params->words[position];
}

template <typename Tile>
GPU_FUNCTION uint32_t next_word(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  return word_at(tile, cursor++);
}

template <int Words, typename Tile>
GPU_FUNCTION int64_t next_number(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  uint64_t value = 0;
  GPU_UNROLL
  for (int i = 0; i < Words; ++i) value |= uint64_t(next_word(tile, cursor)) << (16 * i);
  return int64_t(value);
}

GPU_FUNCTION float real_from_bits(int64_t bits, float) { return same_bits<float>(uint32_t(bits)); }
#if !defined(__METAL_VERSION__)
GPU_FUNCTION double real_from_bits(int64_t bits, double) { return same_bits<double>(bits); }
#endif

template <typename Tile, typename T = typename Tile::Real>
GPU_FUNCTION T next_real(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  return real_from_bits(next_number<sizeof(T) / 2>(tile, cursor), T());
}

// A tensor, as a matrix.
struct Operand {
  bool is_absent;
  GPU_GLOBAL char* data;
  int64_t row_step, column_step;
  Storage storage;
};

template <typename Tile>
GPU_FUNCTION Operand next_operand(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  uint32_t described = next_word(tile, cursor);
  if (described == kAbsent) return {true, tile.buffers->each[0], 0, 0, Storage::kComputed};
  const Storage storage = Storage(next_word(tile, described));
  const uint32_t buffer = next_word(tile, described);
  const int64_t offset = next_number<kOffsetWords>(tile, described);
  const int64_t row_step = next_number<kStepWords>(tile, described);
  const int64_t column_step = next_number<kStepWords>(tile, described);
  return {false, resolve(*tile.buffers, buffer, offset), row_step, column_step, storage};
}

template <typename T>
GPU_FUNCTION T read_entry(BATCHOPS_IN(Operand) from, int64_t row, int64_t column) {
  return read_real<T>(from.data, row * from.row_step + column * from.column_step, from.storage);
}

// For results, whose rows are dense.
template <typename T>
GPU_FUNCTION void write_entry(BATCHOPS_IN(Operand) to, int64_t row, int64_t column, T value) {
  write_real(to.data, row * to.row_step + column, to.storage, value);
}

template <typename Tile>
GPU_FUNCTION typename Tile::Quads quad_at(BATCHOPS_IN(Tile) tile, uint32_t row, uint32_t quad) {
  return tile.quads + (row * tile.row_step + quad * tile.quad_step);
}

// Items count the quads of samples first, and then something else.
template <typename Tile>
GPU_FUNCTION uint32_t quad_of(BATCHOPS_IN(Tile) tile, uint32_t item) {
  return item & ((1u << tile.quad_shift) - 1);
}

#define GPU_FOR_LANES(name) GPU_UNROLL for (int name = 0; name < kLanes; ++name)

// Each of these becomes one 16-byte access.
template <typename Quads, typename T>
GPU_FUNCTION void read_quad(Quads from, BATCHOPS_THREAD T* lanes) {
  GPU_FOR_LANES(i) lanes[i] = from->lane[i];
}

template <typename Quads, typename T>
GPU_FUNCTION void write_quad(Quads to, BATCHOPS_THREAD const T* lanes) {
  GPU_FOR_LANES(i) to->lane[i] = lanes[i];
}

template <typename Quads, typename T>
GPU_FUNCTION void scale_by_quad(Quads factor, BATCHOPS_THREAD T* lanes) {
  GPU_FOR_LANES(i) lanes[i] *= factor->lane[i];
}

}  // namespace gpu
}  // namespace batchops
