// The draws of an exact Fisher-Yates shuffle: step i swaps entry i with entry i + draw, for a draw
// below n - i. Several steps share one random word, which is rejected as a whole if it would bias
// them (Brackett-Rozinsky and Lemire, "Batched Ranged Random Integer Generation").
#pragma once

#include "core/stream.h"

namespace batchops {

// The bounds of a word's steps multiply to 2^24 at most, so under 1 word in 256 is rejected. The
// count is fixed for the row so that a GPU thread can find any step's word without a scan.
BATCHOPS_INLINE uint32_t steps_per_word(uint32_t n) { return 24 / bit_length((n - 1) | 1); }

// The product of the bounds of steps [first, end).
BATCHOPS_INLINE uint32_t outcome_count(uint32_t n, uint32_t first, uint32_t end) {
  uint32_t outcomes = 1;
  for (uint32_t step = first; step < end; ++step) outcomes *= n - step;
  return outcomes;
}

// Whether `word` needs a look from unbiased_word. Nearly always false, and free of division.
template <typename Word>
BATCHOPS_INLINE auto may_be_biased(Word word, uint32_t outcomes) {
  return word * outcomes < outcomes;
}

// `word`, the row's word number `position`, or else the first of its replacements that is fair.
BATCHOPS_INLINE uint32_t unbiased_word(BATCHOPS_IN(RowStream<uint32_t>) stream, uint32_t position,
                                       uint32_t word, uint32_t outcomes) {
  constexpr uint32_t kBlocksPerAttempt = 256;
  uint32_t block = position / 4;
  while (may_be_biased(word, outcomes) && word * outcomes < (0u - outcomes) % outcomes) {
    block += kBlocksPerAttempt;
    const PhiloxBlock<uint32_t> words = stream_block(stream, block);
    word = word_at(words, position % 4);
  }
  return word;
}

template <typename Word>
struct SwapDraw {
  Word partner;  // the entry that this step swaps with
  Word rest;     // what is left of the word for the next step
};

template <typename Word>
BATCHOPS_INLINE SwapDraw<Word> draw_swap(Word word, uint32_t n, uint32_t step) {
  const WordPair<Word> product = multiply_wide(word, n - step);
  return {product.high + step, product.low};
}

// In the rest, `Row` is a pointer to 16- or 32-bit entries, in any address space.

// The partners of steps [first, end), which `word` serves.
template <typename Row>
BATCHOPS_INLINE void draw_partners(uint32_t word, uint32_t n, uint32_t first, uint32_t end,
                                   Row partners) {
  for (uint32_t step = first; step < end; ++step) {
    const SwapDraw<uint32_t> draw = draw_swap(word, n, step);
    partners[step] = draw.partner;
    word = draw.rest;
  }
}

// Turns partners into the first entries of the permutation. `unplaced` starts as 0, 1, ..., n - 1.
template <typename Row>
BATCHOPS_INLINE void swap_row(Row row, Row unplaced, uint32_t steps) {
  BATCHOPS_UNROLL_BY_4
  for (uint64_t step = 0; step < steps; ++step) {
    const uint32_t partner = row[step];
    row[step] = unplaced[partner];
    unplaced[partner] = unplaced[step];
  }
}

// Turns the partners of all n steps into the inverse permutation, by making the swaps in reverse.
template <typename Row>
BATCHOPS_INLINE void unswap_row(Row row, uint32_t n) {
  for (uint32_t step = n; step-- > 0;) {
    const uint32_t partner = row[step];
    row[step] = row[partner];
    row[partner] = step;
  }
}

}  // namespace batchops
