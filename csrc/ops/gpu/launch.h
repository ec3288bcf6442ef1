// Starts a kernel on whichever GPU holds its buffers.
#pragma once

#include "abi/tensors.h"
#include "cpu/write_queue.h"
#include "gpu/params.h"
#include "plan/nest.h"

namespace batchops::gpu {

struct Grid {
  int64_t blocks;
  int64_t shared_bytes = 0;  // for CUDA; a Metal kernel declares its own
  int64_t threads = kBlockThreads;
};

// Kernels loop over whatever the grid does not cover.
inline int64_t blocks_for(int64_t tasks) { return std::min<int64_t>(tasks, kMostBlocks); }

// Goes through the batchops::_launch op, which cuda/launch.cpp and python/batchops/_metal
// implement.
void launch_with_words(const std::string& kernel, const std::vector<Tensor>& buffers, Ints params,
                       Grid grid);

template <typename Params>
void launch(const std::string& kernel, const std::vector<Tensor>& buffers, const Params& params,
            Grid grid) {
  static_assert(sizeof(Params) <= kMostParamBytes && sizeof(Params) % sizeof(int64_t) == 0);
  launch_with_words(kernel, buffers,
                    {reinterpret_cast<const int64_t*>(&params), sizeof(Params) / sizeof(int64_t)},
                    grid);
}

template <typename Params>
void queue_launch(cpu::WriteQueue& writes, const std::string& kernel,
                  const std::vector<Tensor>& buffers, const Params& params, Grid grid) {
  writes.add(0, [=](char*) { launch(kernel, buffers, params, grid); });
}

// `value` is at least 1.
Divisor divisor_of(int64_t value);

// Fills a kernel's array of loops.
class LoopWriter {
 public:
  explicit LoopWriter(std::span<Loop> loops) : loops_(loops) {}

  LoopRange add(const Nest& nest);

 private:
  std::span<Loop> loops_;
  int64_t used_ = 0;
};

}  // namespace batchops::gpu
