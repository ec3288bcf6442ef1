// Which tokens are masked, and with what. This implements "Masked tokens" in docs/stream.md, a
// stored format.
#pragma once

#include "core/stream.h"

namespace batchops {

// A group of tokens takes word 0 of kGroupBlocks blocks, then word 1, and so on. Neighbouring lanes
// or threads then serve neighbouring tokens.
BATCHOPS_CONSTANT int kGroupBlocks = 64;
BATCHOPS_CONSTANT int kGroupTokens = 4 * kGroupBlocks;

BATCHOPS_CONSTANT int kIgnoredLabel = -100;

template <typename Word>
BATCHOPS_INLINE PhiloxBlock<Word> masking_block(uint64_t key, uint32_t purpose,
                                                BATCHOPS_IN(WordPair<Word>) number) {
  const WordPair<Word> key_words = {Word(uint32_t(key)), Word(uint32_t(key >> 32))};
  const PhiloxBlock<Word> counter = {{Word(purpose), Word(0u), number.low, number.high}};
  return philox<Word>(key_words, counter);
}

// `vocab_size` is at most 2^32.
BATCHOPS_INLINE int64_t random_token(uint64_t key, uint64_t position, uint64_t vocab_size) {
  const WordPair<uint32_t> number = split_words(position);
  const PhiloxBlock<uint32_t> block = masking_block<uint32_t>(key, kReplacementCounter, number);
  return int64_t((block.word[1] * vocab_size + (block.word[0] * vocab_size >> 32)) >> 32);
}

// What the model sees in place of a token that was chosen because its `word` is below `threshold`.
BATCHOPS_INLINE int64_t disguise(int64_t id, uint32_t word, uint64_t threshold, int64_t mask_id,
                                 uint64_t vocab_size, uint64_t key, uint64_t position) {
  const uint64_t tenfold = uint64_t(word) * 10;
  if (tenfold - 8 * threshold < threshold) return random_token(key, position, vocab_size);
  return tenfold < 8 * threshold ? mask_id : id;
}

}  // namespace batchops
