// Masks tokens for a masked language model.
#pragma once

#include "core/masking.h"
#include "gpu/dialect.h"
#include "gpu/masking_params.h"

namespace batchops {
namespace gpu {

GPU_FUNCTION bool is_among(int64_t id, const GPU_GLOBAL int64_t* ids, int64_t count) {
  bool found = false;
  for (int64_t i = 0; i < count && !found; ++i) found = ids[i] == id;
  return found;
}

GPU_FUNCTION void mask_tokens(GPU_GLOBAL int64_t* inputs, GPU_GLOBAL int64_t* labels,
                              const GPU_GLOBAL int64_t* ids, const GPU_GLOBAL int64_t* keys,
                              const GPU_GLOBAL uint8_t* protected_mask,
                              const GPU_GLOBAL int64_t* protected_ids,
                              GPU_PARAMS MaskingParams& params, Position at) {
  const int64_t threads = int64_t(at.blocks) * kBlockThreads;
  for (int64_t draw = int64_t(at.block) * kBlockThreads + at.index; draw < params.draws;
       draw += threads) {
    const Division split = divide(draw, params.draws_per_key);
    const uint64_t key = uint64_t(keys[split.quotient]), number = uint64_t(split.remainder);
    const WordPair<uint32_t> counter = split_words(number);
    const PhiloxBlock<uint32_t> block = masking_block<uint32_t>(key, kChoiceCounter, counter);
    const int64_t first = int64_t(number / kGroupBlocks * kGroupTokens + number % kGroupBlocks);
    GPU_UNROLL
    for (uint32_t i = 0; i < 4; ++i) {
      const int64_t position = first + i * kGroupBlocks;
      if (position >= params.tokens_per_key) continue;
      const int64_t token = split.quotient * params.tokens_per_key + position, id = ids[token];
      const uint32_t word = word_at(block, i);
      const bool chosen = int64_t(word) < params.threshold &&
                          !(params.has_protected_mask && protected_mask[token]) &&
                          !is_among(id, protected_ids, params.protected_id_count);
      labels[token] = chosen ? id : int64_t(kIgnoredLabel);
      inputs[token] = chosen ? disguise(id, word, uint64_t(params.threshold), params.mask_id,
                                        uint64_t(params.vocab_size), key, uint64_t(position))
                             : id;
    }
  }
}

}  // namespace gpu
}  // namespace batchops
