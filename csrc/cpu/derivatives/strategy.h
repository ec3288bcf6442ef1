// How a plan is run on a batch: its layout, its tile size and its use of threads.
#pragma once

#include <cstdint>

#include "cpu/derivatives/kernels.h"

namespace batchops::cpu {

struct Strategy {
  bool feature_lanes = false;
  int64_t tile_groups = 1;
  int64_t workers = 1;  // each takes its own samples
  bool shares = false;  // one worker, whose large products the threads share
};

template <typename T>
Strategy choose_strategy(const derivatives::Plan& plan, const Batch<T>& batch);

}  // namespace batchops::cpu
