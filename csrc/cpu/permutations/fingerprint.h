// Tells whether a row of n indices below n is a permutation, with loads alone.
//
// Index i stands for the 64 bits that start at position i of a random string. A row's fingerprint
// is the XOR of those windows, so the order of its indices does not matter, and a permutation has
// the fingerprint of 0, 1, ..., n - 1. Any other row misses some index, so the set of indices that
// it holds an even number of times is not empty. The difference between the two fingerprints is
// the XOR of that set's windows: a Toeplitz hash of the set. The last of those windows brings a
// fresh random bit to each bit of it in turn, so it is zero with a chance of 2^-64, or of 2^-57
// where windows have 57 bits, whatever the row.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/simd.h"

namespace batchops::cpu {

// `Unit` is the number of bits from one index's window to the next's. Bytes save two instructions
// an index, and single bits keep the string of a long row in the cache.
template <int Unit>
struct Windows {
  static constexpr int64_t kLongestRow = Unit == 8 ? 256 << 10 : 8 << 20;
  static constexpr int kBits = Unit == 8 ? 64 : 57;

  // The string is drawn once in each process, at first use.
  Windows();

  BATCHOPS_INLINE uint64_t operator()(uint64_t index) const {
    if constexpr (Unit == 8) return load<uint64_t>(string + index);
    return load<uint64_t>(string + index / 8) >> index % 8;
  }

  // Of a XOR of windows, only the bits that every window fills are compared.
  static uint64_t significant(uint64_t bits) { return bits << (64 - kBits); }

  // The XOR of the first n windows.
  uint64_t of_range(int64_t n) const;

  const uint8_t* string;
};

// Stands in for a set of seen.h, for rows as long as their range.
template <int Unit>
class SeenFingerprints {
 public:
  static bool suits(int64_t n, int64_t count) {
    return count == n && n <= Windows<Unit>::kLongestRow;
  }

  SeenFingerprints(int64_t n, int64_t, int64_t, int64_t most_rows)
      : n_(n), rows_(std::min(most_rows, kMostRows)), expected_(windows_.of_range(n)) {
    std::fill_n(sums_.begin(), rows_, 0);
  }

  int64_t rows() const { return rows_; }

  struct Marker {
    Windows<Unit> windows;
    uint64_t* sum;
    // Two chains, so that one XOR need not wait for the one before it.
    uint64_t even = 0, odd = 0;

    BATCHOPS_INLINE void operator()(uint64_t index) {
      even ^= windows(index);
      asm("" : "+r"(even));  // or GCC moves each index into a vector to gather with it
      std::swap(even, odd);
    }
    BATCHOPS_INLINE void next_row() { *sum++ ^= std::exchange(even, 0) ^ std::exchange(odd, 0); }
  };

  Marker marker(int64_t row) { return {windows_, sums_.data() + row}; }

  void add_all(const SeenFingerprints& other) {
    for (int64_t row = 0; row < rows_; ++row) sums_[row] ^= other.sums_[row];
  }

  // Counts n for each row that is a permutation, and nothing for any other.
  int64_t take_count() {
    int64_t whole = 0;
    for (int64_t row = 0; row < rows_; ++row)
      whole += Windows<Unit>::significant(std::exchange(sums_[row], 0) ^ expected_) == 0;
    return whole * n_;
  }

 private:
  static constexpr int64_t kMostRows = 256;
  Windows<Unit> windows_;
  int64_t n_, rows_;
  uint64_t expected_;
  std::array<uint64_t, kMostRows> sums_;
};

}  // namespace batchops::cpu
