// What the derivative kernels are told: a plan as a list of words, and the shape of a tile.
#pragma once

#include "gpu/params.h"

namespace batchops {
namespace gpu {

// A tile seldom has work for more threads, and each warp pays to decode every command.
BATCHOPS_CONSTANT int kTileThreads = 128;

// A tile holds one Quad for each row (a feature of a slot) and each four samples.
BATCHOPS_CONSTANT int kLanes = 4;

template <typename T>
struct alignas(16) Quad {
  T lane[kLanes];
};

// Rows count from 1 and operands start after word 0, so this is neither.
BATCHOPS_CONSTANT uint32_t kAbsent = 0;

// Weights are staged in panels of up to this many quads of rows. One quad of padding puts
// neighbouring columns in different banks.
BATCHOPS_CONSTANT int kPanelQuads = 16;
BATCHOPS_CONSTANT int kPanelPitch = kPanelQuads + 1;
BATCHOPS_CONSTANT int kDeepPanelDepth = 64;     // for float on CUDA
BATCHOPS_CONSTANT int kShallowPanelDepth = 32;  // where shared memory is scarcer

// How a tensor holds its numbers. kComputed is the type of the arithmetic, float or double.
enum class Storage : uint32_t { kComputed, kFloat16, kBFloat16 };

// A word holds any row or count, or 16 bits of a longer value, the lowest first.
BATCHOPS_CONSTANT int kStepWords = 3;
BATCHOPS_CONSTANT int kOffsetWords = 4;

// Each command is followed by these words. An operand is the position of a tensor's description:
// storage, buffer, byte offset, row step, column step. A table is: operand, columns, run, period,
// rows[period], and column c lies in row rows[c / run % period] + c % run + c / (run * period).
enum class Command : uint32_t {
  kClear,         // the number of rows, from the first
  kLoadInput,     // table
  kLoadGradient,  // table
  kStore,         // table
  kActivate,      // width, source, targets[4], function, a, b
  kSum,           // width, target, length in words, {factor count, scale, factors}[]
  kGather,        // width, target, count, {source, to, length}[count]
  kProduct,       // width, count, bias, biased, row, matrix, column, transposed, depth,
                  // {target, gain, source}[count]
  kFinish,        // the same words; adds the bias and the gain to a product that torch has made
  kOuterSum,   // width, depth, operand, offset, row step, overwrites, count, {left, right}[count]
  kOuterEach,  // the same words, for a tensor with a row for each sample
  kEraseSum,   // operand, length
  kEraseEach,  // operand, length
};

// On CUDA every offset is from the first buffer.
struct Address {
  int64_t buffer, offset;
};

BATCHOPS_CONSTANT int kMetalBuffers = 30;
BATCHOPS_CONSTANT int kInlineWords = 1968;

struct TileParams {
  int64_t first_sample, end_sample;
  int64_t begin, end;                       // the commands to run
  int64_t quad_shift;                       // a tile has 1 << quad_shift quads of samples
  int64_t quad_step, row_step, block_step;  // in quads; the last two only off chip
  int64_t panel_depth;
  int64_t is_spilled;  // whether the words are uint32_t at `spilled`, rather than in `words`
  Address spilled, workspace;
  uint16_t words[kInlineWords];
};

BATCHOPS_CONSTANT int kWordsPerSpill = 1016;

struct SpillParams {
  int64_t first, count;
  uint32_t words[kWordsPerSpill];
};

// Each block of the last launch adds up this many neighbouring entries of a gradient.
BATCHOPS_CONSTANT int kTotalsPerBlock = 32;
BATCHOPS_CONSTANT int kTotalsPerLaunch = kMetalBuffers - 1;

struct Total {
  Address result;
  int64_t first, length;  // its place in each row of partial sums
  int64_t end_block;
};

// The partial sums are the first buffer.
struct TotalParams {
  int64_t rows, row_step, storage;
  Total totals[kTotalsPerLaunch];
};

}  // namespace gpu
}  // namespace batchops
