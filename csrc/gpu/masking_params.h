#pragma once

#include "gpu/params.h"

namespace batchops {
namespace gpu {

// A draw is one Philox block, which serves four tokens.
struct MaskingParams {
  int64_t draws;
  Divisor draws_per_key;
  int64_t tokens_per_key, threshold, mask_id, vocab_size;
  int64_t has_protected_mask, protected_id_count;
};

}  // namespace gpu
}  // namespace batchops
