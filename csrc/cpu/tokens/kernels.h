// The CPU kernels of the token ops. Each takes a plan that csrc/plan has checked.
#pragma once

#include "plan/tokens/masking.h"
#include "plan/tokens/ragged.h"

namespace batchops::cpu {

// Waking a thread costs as much as moving about this many tokens.
constexpr int64_t kTokensPerThread = 1 << 15;

struct MaskingBuffers {
  const int64_t *keys, *ids;
  const bool* protected_mask;  // or null
  Ints protected_ids;
  int64_t *inputs, *labels;
};

void mask_tokens(const MaskingPlan& plan, const MaskingBuffers& buffers);

void pad(std::span<const IdArray> sequences, const Padding& padding, int64_t* padded, bool* mask);

void join(std::span<const IdArray> sequences, Ints starts, std::optional<int64_t> separator,
          int64_t* joined);

}  // namespace batchops::cpu
