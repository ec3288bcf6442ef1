// Where each row's random words come from. This file, fisher_yates.h and bijection.h implement
// docs/stream.md, a stored format: saved seeds depend on every constant in them.
#pragma once

#include "core/philox.h"

namespace batchops {

// Rows up to this length use Fisher-Yates, and longer ones the bijection.
BATCHOPS_CONSTANT int kLongestShortRow = 1024;

// Values of counter word 0 that no permutation reaches, each kept for one other use.
BATCHOPS_CONSTANT uint32_t kNameCounter = 0xFFFFFFFFu;
BATCHOPS_CONSTANT uint32_t kChoiceCounter = 0xFFFFFFFEu;
BATCHOPS_CONSTANT uint32_t kReplacementCounter = 0xFFFFFFFDu;

template <typename Word>
struct RowStream {
  WordPair<Word> key, row;
  uint32_t length;  // modulo 2^32
};

BATCHOPS_INLINE RowStream<uint32_t> row_stream(uint64_t key, uint64_t row, uint64_t length) {
  return {split_words(key), split_words(row), uint32_t(length)};
}

template <typename Word>
BATCHOPS_INLINE PhiloxBlock<Word> stream_block(BATCHOPS_IN(RowStream<Word>) stream, Word block) {
  const PhiloxBlock<Word> counter = {{block, Word(stream.length), stream.row.low, stream.row.high}};
  return philox<Word>(stream.key, counter);
}

// The key of one named tensor of a model.
BATCHOPS_INLINE uint64_t named_key(uint64_t key, uint64_t name_hash) {
  const RowStream<uint32_t> stream = row_stream(key, name_hash, 0);
  const PhiloxBlock<uint32_t> block = stream_block(stream, uint32_t(kNameCounter));
  return uint64_t(block.word[1]) << 32 | block.word[0];
}

// The bits needed to write `value`, which is not 0.
BATCHOPS_INLINE int bit_length(uint64_t value) {
#if defined(__METAL_VERSION__)
  return 64 - int(metal::clz(value));
#elif defined(__CUDA_ARCH__)
  return 64 - __clzll(value);
#else
  return 64 - __builtin_clzll(value);
#endif
}

}  // namespace batchops
