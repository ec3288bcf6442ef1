// One call of mask_tokens.
#pragma once

#include <cmath>

#include "core/masking.h"
#include "plan/require.h"
#include "plan/rounding.h"

namespace batchops {

// There is one key, except under vmap, where each has its own run of tokens.
struct MaskingPlan {
  int64_t keys, tokens_per_key, groups_per_key;
  int64_t threshold, mask_id, vocab_size;
};

inline MaskingPlan plan_masking(int64_t keys, int64_t tokens_per_key, int64_t mask_id,
                                int64_t vocab_size, double probability) {
  require(mask_id >= 0, "mask_id must not be negative, but is ", mask_id);
  require(1 <= vocab_size && vocab_size <= int64_t{1} << 32,
          "vocab_size must be between 1 and 2**32, but is ", vocab_size);
  require(0 <= probability && probability <= 1, "probability must be between 0 and 1, but is ",
          probability);
  const auto threshold = static_cast<int64_t>(std::ldexp(probability, 32));
  const int64_t groups = ceil_div(tokens_per_key, kGroupTokens);
  return {keys, tokens_per_key, groups, threshold, mask_id, vocab_size};
}

}  // namespace batchops
