// Philox4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3").
//
// `Word` is uint32_t, or a CPU vector of them that overloads the operators and multiply_wide
// and lesser.
#pragma once

#include "core/portable.h"

namespace batchops {

template <typename Word>
struct WordPair {
  Word low, high;
};

template <typename Word>
struct PhiloxBlock {
  Word word[4];
};

BATCHOPS_INLINE WordPair<uint32_t> split_words(uint64_t value) {
  return {uint32_t(value), uint32_t(value >> 32)};
}

BATCHOPS_INLINE WordPair<uint32_t> multiply_wide(uint32_t a, uint32_t b) {
  return split_words(uint64_t(a) * b);
}

// Unlike an index that varies, this keeps the block in a GPU's registers.
BATCHOPS_INLINE uint32_t word_at(BATCHOPS_IN(PhiloxBlock<uint32_t>) block, uint32_t i) {
  return i == 0 ? block.word[0] : i == 1 ? block.word[1] : i == 2 ? block.word[2] : block.word[3];
}

template <typename Word>
BATCHOPS_INLINE PhiloxBlock<Word> philox(BATCHOPS_IN(WordPair<Word>) key,
                                         BATCHOPS_IN(PhiloxBlock<Word>) counter) {
  Word key0 = key.low, key1 = key.high;
  Word x0 = counter.word[0], x1 = counter.word[1], x2 = counter.word[2], x3 = counter.word[3];
  for (int round = 0; round < 10; ++round) {
    const WordPair<Word> first = multiply_wide(x0, 0xD2511F53u);
    const WordPair<Word> second = multiply_wide(x2, 0xCD9E8D57u);
    x0 = second.high ^ x1 ^ key0;
    x1 = second.low;
    x2 = first.high ^ x3 ^ key1;
    x3 = first.low;
    key0 = key0 + 0x9E3779B9u;
    key1 = key1 + 0xBB67AE85u;
  }
  return {{x0, x1, x2, x3}};
}

}  // namespace batchops
