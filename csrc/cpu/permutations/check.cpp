// Checks that stored rows are permutations, or the starts of permutations.
#include <vector>

#include "cpu/permutations/kernels.h"
#include "cpu/permutations/stored.h"

namespace batchops::cpu {
namespace {

// Remembers the indices of one row. A slot holds the number of the last row that used it, so
// nothing needs clearing between rows.
class RowStamps {
 public:
  explicit RowStamps(int64_t n) : stamps_(n + 1) {}

  void start_row() {
    if (++stamp_ == 0) std::fill(stamps_.begin(), stamps_.end(), stamp_++);
    stamps_.back() = stamp_;
  }

  // Whether all are new to this row and below n.
  bool add(const uint64_t* indices, int64_t count) {
    uint16_t* const stamps = stamps_.data();
    const uint16_t stamp = stamp_;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      if (std::exchange(stamps[indices[i]], stamp) == stamp) return false;
    }
    return true;
  }

 private:
  std::vector<uint16_t> stamps_;
  uint16_t stamp_ = 0;
};

// The same in one bit an index, for rows whose stamps would not fit the cache.
class RowBitmap {
 public:
  explicit RowBitmap(int64_t n) : n_(n), bits_(n / 64 + 1) {}

  void start_row() {
    std::fill_n(bits_.data(), n_ / 64, 0);
    bits_[n_ / 64] = uint64_t{1} << n_ % 64;
  }

  bool add(const uint64_t* indices, int64_t count) {
    uint64_t* const bits = bits_.data();
    uint64_t repeats = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t word = indices[i] / 64, bit = uint64_t{1} << indices[i] % 64;
      repeats |= bits[word] & bit;
      bits[word] |= bit;
    }
    return repeats == 0;
  }

 private:
  const int64_t n_;
  const Scratch<uint64_t> bits_;
};

// For a few indices out of very many, and to name the fault that the faster checks have found.
void check_by_sorting(const IndexRows& perm, int64_t row, int64_t n) {
  const Scratch<uint64_t> indices(perm.count);
  uint64_t *const begin = indices.data(), *const end = begin + perm.count;
  read_rows(perm, {row, 1, 0, perm.count}, UINT64_MAX, begin);
  std::sort(begin, end);
  require(end[-1] < static_cast<uint64_t>(n), "perm must hold indices from 0 to ", n - 1,
          ", but row ", row, " has ", static_cast<int64_t>(end[-1]));
  if (const uint64_t* repeat = std::adjacent_find(begin, end); repeat != end) {
    refuse("perm must not repeat an index, but row ", row, " repeats ", *repeat);
  }
}

template <typename Seen>
void check_rows(const IndexRows& perm, int64_t begin, int64_t end, int64_t n) {
  constexpr int64_t kTile = kIndicesPerTile / 2;
  const int64_t tile_rows = std::max<int64_t>(kTile / perm.count, 1);
  uint64_t tile[kTile];
  Seen seen(n);
  for (int64_t row = begin; row < end; row += tile_rows) {
    for (int64_t first = 0; first < perm.count; first += kTile) {
      const RowSlice slice{row, std::min(tile_rows, end - row), first,
                           std::min(kTile, perm.count - first)};
      read_rows(perm, slice, n, tile);
      for (int64_t i = 0; i < slice.rows; ++i) {
        if (first == 0) seen.start_row();
        if (!seen.add(tile + i * slice.count, slice.count)) check_by_sorting(perm, row + i, n);
      }
    }
  }
}

}  // namespace

void check_permutations(const IndexRows& perm, int64_t n) {
  if (perm.count == 0) return;
  constexpr int64_t kMostStamps = 1 << 17;
  parallel_for(perm.rows, ceil_div(8192, perm.count), [&](int64_t begin, int64_t end) {
    if (n <= kMostStamps) return check_rows<RowStamps>(perm, begin, end, n);
    if (n / 4096 <= perm.count) return check_rows<RowBitmap>(perm, begin, end, n);
    for (int64_t row = begin; row < end; ++row) check_by_sorting(perm, row, n);
  });
}

}  // namespace batchops::cpu
