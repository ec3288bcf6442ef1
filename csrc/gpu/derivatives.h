// Takes tiles of a batch through the commands of a derivative plan.
#pragma once

#include "gpu/tile_elementwise.h"
#include "gpu/tile_products.h"

namespace batchops {
namespace gpu {

template <typename Tile>
GPU_FUNCTION void run_command(BATCHOPS_IN(Tile) tile, Cursor cursor) {
  const Command command = Command(next_word(tile, cursor));
  switch (command) {
    case Command::kClear:
      return clear_rows(tile, cursor);
    case Command::kLoadInput:
    case Command::kLoadGradient:
    case Command::kStore:
      return transfer(tile, cursor, command);
    case Command::kActivate:
      return activate(tile, cursor);
    case Command::kSum:
      return sum_terms(tile, cursor);
    case Command::kGather:
      return gather(tile, cursor);
    case Command::kProduct:
    case Command::kFinish:
      return product(tile, cursor, command);
    case Command::kOuterSum:
    case Command::kOuterEach:
      return outer_products(tile, cursor, command);
    case Command::kEraseSum:
      return erase(tile, cursor, tile.block, tile.is_first ? 1 : 0);
    case Command::kEraseEach:
      return erase(tile, cursor, tile.first_sample, tile.samples);
  }
}

template <typename T, typename Quads>
GPU_FUNCTION void run_tiles(BATCHOPS_IN(Buffers) buffers, GPU_PARAMS TileParams& params,
                            GPU_SHARED Quad<T>* panel, Quads quads, uint32_t row_step,
                            BATCHOPS_IN(Position) at) {
  const GPU_GLOBAL uint32_t* const spilled = reinterpret_cast<const GPU_GLOBAL uint32_t*>(
      resolve(buffers, params.spilled.buffer, params.spilled.offset));
  const int64_t lanes = int64_t(kLanes) << params.quad_shift;
  const int64_t start = params.first_sample + at.block * lanes;
  for (int64_t first = start; first < params.end_sample; first += at.blocks * lanes) {
    const Tile<T, Quads> tile = {&params,       &buffers,
                                 spilled,       panel,
                                 quads,         uint32_t(params.quad_step),
                                 row_step,      uint32_t(params.quad_shift),
                                 at.index,      at.block,
                                 first,         uint32_t(smaller(lanes, params.end_sample - first)),
                                 first == start};
    for (uint32_t cursor = uint32_t(params.begin); cursor < uint32_t(params.end);) {
      run_command(tile, cursor);
      block_barrier();
    }
  }
}

// Shared memory holds the panel and then the tile.
template <typename T>
GPU_FUNCTION void run_on_chip(BATCHOPS_IN(Buffers) buffers, GPU_PARAMS TileParams& params,
                              GPU_SHARED Quad<T>* shared, Position at) {
  run_tiles(buffers, params, shared, shared + uint32_t(params.panel_depth) * kPanelPitch, 1, at);
}

// The tile is this block's part of a workspace in global memory.
template <typename T>
GPU_FUNCTION void run_off_chip(BATCHOPS_IN(Buffers) buffers, GPU_PARAMS TileParams& params,
                               GPU_SHARED Quad<T>* shared, Position at) {
  GPU_GLOBAL Quad<T>* const workspace = reinterpret_cast<GPU_GLOBAL Quad<T>*>(
      resolve(buffers, params.workspace.buffer, params.workspace.offset));
  run_tiles(buffers, params, shared, workspace + at.block * params.block_step,
            uint32_t(params.row_step), at);
}

GPU_FUNCTION void spill_words(GPU_GLOBAL uint32_t* words, GPU_PARAMS SpillParams& params,
                              Position at) {
  const uint32_t i = at.block * kBlockThreads + at.index;
  if (i < params.count) words[params.first + i] = params.words[i];
}

// Adds up the rows of partial sums in a fixed order. `shared` has a number for each thread.
template <typename T>
GPU_FUNCTION void add_partial_sums(BATCHOPS_IN(Buffers) buffers, GPU_PARAMS TotalParams& params,
                                   GPU_SHARED T* shared, Position at) {
  int which = 0;
  while (at.block >= params.totals[which].end_block) ++which;
  GPU_PARAMS Total& total = params.totals[which];
  const int64_t block = at.block - (which == 0 ? 0 : params.totals[which - 1].end_block);
  const int64_t entry = block * kTotalsPerBlock + at.index % kTotalsPerBlock;
  const GPU_GLOBAL T* const column =
      reinterpret_cast<const GPU_GLOBAL T*>(buffers.each[0]) + total.first + entry;
  const int slices = kBlockThreads / kTotalsPerBlock;
  const int rows = entry < total.length ? int(params.rows) : 0;
  T sum = 0;
  GPU_UNROLL_BY_4
  for (int row = int(at.index / kTotalsPerBlock); row < rows; row += slices) {
    sum += column[row * params.row_step];
  }
  shared[at.index] = sum;
  block_barrier();
  if (at.index >= kTotalsPerBlock || entry >= total.length) return;
  for (int slice = 1; slice < slices; ++slice) sum += shared[at.index + slice * kTotalsPerBlock];
  write_real(resolve(buffers, total.result.buffer, total.result.offset), entry,
             Storage(params.storage), sum);
}

}  // namespace gpu
}  // namespace batchops
