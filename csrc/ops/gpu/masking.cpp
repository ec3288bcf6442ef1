#include "ops/gpu/masking.h"

#include "gpu/masking_params.h"
#include "ops/gpu/launch.h"

namespace batchops::gpu {

void mask_tokens(const MaskingPlan& plan, const Tensor& inputs, const Tensor& labels,
                 const Tensor& ids, const Tensor& keys, const std::optional<Tensor>& protected_mask,
                 const std::optional<Tensor>& protected_ids) {
  const int64_t draws_per_key = plan.groups_per_key * kGroupBlocks;
  if (plan.keys * draws_per_key == 0) return;
  const MaskingParams params{.draws = plan.keys * draws_per_key,
                             .draws_per_key = divisor_of(draws_per_key),
                             .tokens_per_key = plan.tokens_per_key,
                             .threshold = plan.threshold,
                             .mask_id = plan.mask_id,
                             .vocab_size = plan.vocab_size,
                             .has_protected_mask = protected_mask.has_value(),
                             .protected_id_count = protected_ids ? protected_ids->numel() : 0};
  // `keys` stands in for a buffer that the kernel will not read.
  launch("masking",
         {inputs, labels, ids, keys, protected_mask.value_or(keys),
          params.protected_id_count ? *protected_ids : keys},
         params, {blocks_for(ceil_div(params.draws, kBlockThreads))});
}

}  // namespace batchops::gpu
