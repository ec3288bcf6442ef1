// The launcher of the masking kernel.
#pragma once

#include "abi/tensors.h"
#include "plan/tokens/masking.h"

namespace batchops::gpu {

// Every tensor is contiguous.
void mask_tokens(const MaskingPlan& plan, const Tensor& inputs, const Tensor& labels,
                 const Tensor& ids, const Tensor& keys, const std::optional<Tensor>& protected_mask,
                 const std::optional<Tensor>& protected_ids);

}  // namespace batchops::gpu
