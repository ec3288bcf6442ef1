// Sorts a random sample of range(n) in linear time.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/words.h"

namespace batchops::cpu {

template <typename Index>
class SampleSorter {
 public:
  // `sample` holds `count` distinct values below `n`, evenly spread.
  void sort(Index* sample, int64_t count, int64_t n) {
    if (count <= 64 && n > 8 * count) {
      sort_by_rank(sample, count);
    } else if (n <= 256 * count) {
      sort_by_bitmap(sample, count, n);
    } else {
      sort_by_buckets(sample, count, n);
    }
  }

 private:
  void sort_by_bitmap(Index* sample, int64_t count, int64_t n) {
    table_.assign((n + 63) / 64, 0);
    for (int64_t i = 0; i < count; ++i) table_[sample[i] / 64] |= uint64_t{1} << sample[i] % 64;
    for (size_t word = 0; word < table_.size(); ++word) {
      for_each_set_bit(table_[word], [&](int bit) { *sample++ = word * 64 + bit; });
    }
  }

  void sort_by_rank(Index* sample, int64_t count) {
    copy_.assign(sample, sample + count);
    for (const Index value : copy_) {
      Index rank = 0;
      for (const Index other : copy_) rank += other < value;
      sample[rank] = value;
    }
  }

  // About one value falls in each bucket, which leaves little for the insertion sort to do.
  void sort_by_buckets(Index* sample, int64_t count, int64_t n) {
    const int shift = std::bit_width(static_cast<uint64_t>(n / count)) - 1;
    copy_.assign(sample, sample + count);
    table_.assign(((n - 1) >> shift) + 2, 0);
    for (const Index value : copy_) ++table_[(value >> shift) + 1];
    for (size_t bucket = 1; bucket < table_.size(); ++bucket) table_[bucket] += table_[bucket - 1];
    for (const Index value : copy_) sample[table_[value >> shift]++] = value;
    for (int64_t i = 1; i < count; ++i) {
      for (int64_t j = i; j > 0 && sample[j - 1] > sample[j]; --j)
        std::swap(sample[j - 1], sample[j]);
    }
  }

  std::vector<uint64_t> table_;
  std::vector<Index> copy_;
};

}  // namespace batchops::cpu
