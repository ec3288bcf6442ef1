// Applies and checks stored permutations, and makes the plain copies that long rows need in place.
#pragma once

#include "gpu/move.h"

namespace batchops {
namespace gpu {

struct ReadRows {
  const GPU_GLOBAL char* data;
  GPU_PARAMS StoredRows* perm;
  GPU_PARAMS Loop* loops;
};

// A negative index is read as a very large one.
GPU_FUNCTION uint64_t read_index(BATCHOPS_IN(ReadRows) rows, int64_t position) {
  const GPU_GLOBAL char* from = rows.data + locate(position, rows.loops, rows.perm->loops).src;
  const int64_t bytes = rows.perm->index_bytes;
  if (bytes == 8) return *reinterpret_cast<const GPU_GLOBAL uint64_t*>(from);
  const uint64_t index = bytes == 4   ? *reinterpret_cast<const GPU_GLOBAL uint32_t*>(from)
                         : bytes == 2 ? *reinterpret_cast<const GPU_GLOBAL uint16_t*>(from)
                                      : *reinterpret_cast<const GPU_GLOBAL uint8_t*>(from);
  return rows.perm->is_signed && index >> (8 * bytes - 1) ? ~uint64_t(0) : index;
}

GPU_FUNCTION int64_t entry_of(BATCHOPS_IN(ReadRows) rows, int64_t row, int64_t position) {
  const uint64_t index = read_index(rows, row * rows.perm->k.value + position);
  return index < uint64_t(rows.perm->n) ? int64_t(index) : rows.perm->n - 1;
}

template <typename Unit>
GPU_FUNCTION void permute(GPU_GLOBAL char* dst, const GPU_GLOBAL char* src,
                          const GPU_GLOBAL char* perm, GPU_PARAMS PermuteParams& params,
                          Position at) {
  const ReadRows rows = {perm, &params.perm, params.loops};
  for (int64_t number = at.block; number < params.move.tasks.count; number += at.blocks) {
    const Task task = task_at(number, params.move.tasks);
    block_move<Unit>(dst, src, params.move, params.loops, task, rows, params.scatter != 0,
                     at.index);
  }
}

// Whether index number `position` is new to its row: by comparing it with those before it, or else
// by setting its bit among `seen`.
GPU_FUNCTION bool is_first_use(BATCHOPS_IN(ReadRows) rows, int64_t position, uint64_t index,
                               bool compare, GPU_GLOBAL uint32_t* seen) {
  const Division place = divide(position, rows.perm->k);
  if (compare) {
    for (int64_t earlier = position - place.remainder; earlier < position; ++earlier) {
      if (read_index(rows, earlier) == index) return false;
    }
    return true;
  }
  const uint64_t flag = uint64_t(place.quotient * rows.perm->n) + index;
  const uint32_t bit = 1u << uint32_t(flag % 32);
  return !(atomic_or(seen + flag / 32, bit) & bit);
}

// `flags` starts as zeros. Word 0 is set on any fault, and the rest are the bits of indices seen.
GPU_FUNCTION void check(GPU_GLOBAL uint32_t* flags, const GPU_GLOBAL char* perm,
                        GPU_PARAMS CheckParams& params, Position at) {
  const ReadRows rows = {perm, &params.perm, params.loops};
  const int64_t threads = int64_t(at.blocks) * kBlockThreads;
  for (int64_t i = int64_t(at.block) * kBlockThreads + at.index; i < params.indices; i += threads) {
    const uint64_t index = read_index(rows, i);
    if (index < uint64_t(params.perm.n) &&
        is_first_use(rows, i, index, params.compare != 0, flags + 1))
      continue;
    atomic_or(flags, 1);
    if (params.fail_on_device) {
      GPU_FAIL("perm repeats an index, or holds one that is out of range");
    }
  }
}

struct IdentityRows {};

GPU_FUNCTION int64_t entry_of(BATCHOPS_IN(IdentityRows), int64_t, int64_t position) {
  return position;
}

template <typename Unit>
GPU_FUNCTION void stage(GPU_GLOBAL char* dst, const GPU_GLOBAL char* src,
                        GPU_PARAMS StageParams& params, Position at) {
  const Share share = share_of(at.block, params.block_ends);
  GPU_PARAMS Move& move = params.moves[share.move];
  for (int64_t number = share.first_task; number < move.tasks.count; number += share.task_step) {
    const Task task = task_at(number, move.tasks);
    const IdentityRows rows = {};
    block_move<Unit>(dst, src, move, params.loops, task, rows, false, at.index);
  }
}

}  // namespace gpu
}  // namespace batchops
