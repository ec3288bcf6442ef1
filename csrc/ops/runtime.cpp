// Runs the CPU kernels on torch's own thread pool.
#include "cpu/runtime.h"

#include <torch/csrc/stable/ops.h>

namespace batchops::cpu {

int thread_count() { return static_cast<int>(torch::stable::get_num_threads()); }

void run_on_threads(int64_t count, int64_t grain, void (*task)(int64_t, int64_t, void*),
                    void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, context));
}

}  // namespace batchops::cpu
