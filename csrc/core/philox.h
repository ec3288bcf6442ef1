// Philox4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3").
//
// `Word` is uint32_t, or a CPU vector of them that overloads the operators and the two functions
// below.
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

BATCHOPS_INLINE uint64_t join_words(WordPair<uint32_t> pair) {
  return uint64_t(pair.high) << 32 | pair.low;
}

BATCHOPS_INLINE WordPair<uint32_t> multiply_wide(uint32_t a, uint32_t b) {
  return split_words(uint64_t(a) * b);
}

BATCHOPS_INLINE uint32_t lesser(uint32_t a, uint32_t b) { return a < b ? a : b; }

template <typename Word>
BATCHOPS_INLINE PhiloxBlock<Word> philox(WordPair<Word> key, PhiloxBlock<Word> counter) {
  for (int round = 0; round < 10; ++round) {
    const WordPair<Word> first = multiply_wide(counter.word[0], 0xD2511F53u);
    const WordPair<Word> second = multiply_wide(counter.word[2], 0xCD9E8D57u);
    counter = {{second.high ^ counter.word[1] ^ key.low, second.low,
                first.high ^ counter.word[3] ^ key.high, first.low}};
    key = {key.low + 0x9E3779B9u, key.high + 0xBB67AE85u};
  }
  return counter;
}

}  // namespace batchops
