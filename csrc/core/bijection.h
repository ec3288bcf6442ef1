// A keyed bijection on range(n), so that each entry of a long row is independent work.
//
// An index is two digits, low and high, whose ranges multiply to just over n. A Feistel network
// adds a hash of each digit to the other. Modular addition reaches odd permutations, which XOR
// does not. A result of n or more goes through the network again, which is rare.
#pragma once

#include "core/stream.h"

namespace batchops {

// Eight rounds pass the statistical tests; two more are margin.
BATCHOPS_CONSTANT int kFeistelRounds = 10;

// Keeps both digits below 2^31, so that their sums fit a word.
BATCHOPS_CONSTANT int64_t kLongestRow = int64_t(1) << 62;

struct DigitRanges {
  uint32_t low_bits;    // the low digit is below 2^low_bits
  uint32_t high_range;  // the high digit is below this
};

BATCHOPS_INLINE DigitRanges digit_ranges(uint64_t n) {
  const uint32_t low_bits = bit_length(n - 1) / 2;
  return {low_bits, uint32_t((n - 1) >> low_bits) + 1};
}

BATCHOPS_INLINE WordPair<uint32_t> to_digits(uint64_t index, BATCHOPS_IN(DigitRanges) ranges) {
  return {uint32_t(index) & ((1u << ranges.low_bits) - 1), uint32_t(index >> ranges.low_bits)};
}

BATCHOPS_INLINE uint64_t from_digits(BATCHOPS_IN(WordPair<uint32_t>) digits,
                                     BATCHOPS_IN(DigitRanges) ranges) {
  return uint64_t(digits.high) << ranges.low_bits | digits.low;
}

template <typename Key>
struct RoundKeys {
  Key key[kFeistelRounds];
};

template <typename Key>
BATCHOPS_INLINE RoundKeys<Key> round_keys(BATCHOPS_IN(RowStream<Key>) stream) {
  const PhiloxBlock<Key> a = stream_block(stream, Key(0)), b = stream_block(stream, Key(1)),
                         c = stream_block(stream, Key(2));
  return {{a.word[0], a.word[1], a.word[2], a.word[3], b.word[0], b.word[1], b.word[2], b.word[3],
           c.word[0], c.word[1]}};
}

// Only the high bits of the result are well mixed, and only they are used.
template <typename Word, typename Key>
BATCHOPS_INLINE Word hash_digit(Word digit, Key key) {
  const Word mixed = (digit ^ key) * 0x9E3779B1u;
  return (mixed ^ (mixed >> 15)) * 0x85EBCA6Bu;
}

// One pass through the network, or back through it.
template <bool Inverse, typename Word, typename Key>
BATCHOPS_INLINE WordPair<Word> feistel(BATCHOPS_IN(WordPair<Word>) digits,
                                       BATCHOPS_IN(DigitRanges) ranges,
                                       BATCHOPS_IN(RoundKeys<Key>) keys) {
  const uint32_t low_mask = (1u << ranges.low_bits) - 1, low_shift = 32 - ranges.low_bits;
  const uint32_t range = ranges.high_range;
  Word low = digits.low, high = digits.high;
  for (int pair = 0; pair < kFeistelRounds; pair += 2) {
    // Of a sum and the sum wrapped by `range`, the one in range is the lesser as an unsigned word.
    if (Inverse) {
      const int round = kFeistelRounds - 2 - pair;
      high = high - multiply_wide(hash_digit(low, keys.key[round + 1]), range).high;
      high = lesser(high, high + range);
      low = (low - (hash_digit(high, keys.key[round]) >> low_shift)) & low_mask;
    } else {
      low = (low + (hash_digit(high, keys.key[pair]) >> low_shift)) & low_mask;
      high = high + multiply_wide(hash_digit(low, keys.key[pair + 1]), range).high;
      high = lesser(high, high - range);
    }
  }
  return {low, high};
}

// Entry `index` of the row's permutation, or of its inverse.
template <bool Inverse>
BATCHOPS_INLINE uint64_t bijection(uint64_t index, uint64_t n, BATCHOPS_IN(DigitRanges) ranges,
                                   BATCHOPS_IN(RoundKeys<uint32_t>) keys) {
  do {
    const WordPair<uint32_t> before = to_digits(index, ranges);
    const WordPair<uint32_t> after = feistel<Inverse>(before, ranges, keys);
    index = from_digits(after, ranges);
  } while (index >= n);
  return index;
}

}  // namespace batchops
