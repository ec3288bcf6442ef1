#include "entry.h"
#include "gpu/derivatives.h"

namespace gpu = batchops::gpu;
using FloatQuad = gpu::Quad<float>;

#define TEN(each, tens)                                                                     \
  each(tens##0), each(tens##1), each(tens##2), each(tens##3), each(tens##4), each(tens##5), \
      each(tens##6), each(tens##7), each(tens##8), each(tens##9)
#define BUFFERS(each) TEN(each, a), TEN(each, b), TEN(each, c)
#define PARAMETER(name) device char* name
#define ARGUMENT(name) name
static_assert(gpu::kMetalBuffers == 30, "BUFFERS lists them");

BATCHOPS_KERNEL derivatives_on_chip_4(BUFFERS(PARAMETER), constant gpu::TileParams& params,
                                      BATCHOPS_POSITION_PARAMETERS) {
  threadgroup FloatQuad shared[gpu::kMostMetalSharedBytes / sizeof(FloatQuad)];
  const gpu::Buffers buffers = {{BUFFERS(ARGUMENT)}};
  gpu::run_on_chip<float>(buffers, params, shared, BATCHOPS_POSITION);
}

BATCHOPS_KERNEL derivatives_off_chip_4(BUFFERS(PARAMETER), constant gpu::TileParams& params,
                                       BATCHOPS_POSITION_PARAMETERS) {
  threadgroup FloatQuad panel[gpu::kShallowPanelDepth * gpu::kPanelPitch];
  const gpu::Buffers buffers = {{BUFFERS(ARGUMENT)}};
  gpu::run_off_chip<float>(buffers, params, panel, BATCHOPS_POSITION);
}

BATCHOPS_KERNEL derivatives_total_4(BUFFERS(PARAMETER), constant gpu::TotalParams& params,
                                    BATCHOPS_POSITION_PARAMETERS) {
  threadgroup float sums[gpu::kBlockThreads];
  const gpu::Buffers buffers = {{BUFFERS(ARGUMENT)}};
  gpu::add_partial_sums<float>(buffers, params, sums, BATCHOPS_POSITION);
}

BATCHOPS_KERNEL derivatives_spill(device uint32_t* words, constant gpu::SpillParams& params,
                                  BATCHOPS_POSITION_PARAMETERS) {
  gpu::spill_words(words, params, BATCHOPS_POSITION);
}
