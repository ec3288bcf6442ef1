// Checks that stored rows are permutations, or the starts of permutations.
#include "cpu/permutations/kernels.h"
#include "cpu/permutations/stored.h"

namespace batchops::cpu {
namespace {

// For a few indices out of very many, and to name the fault that marking has found.
void check_by_sorting(const IndexRows& perm, int64_t first_row, int64_t end_row, int64_t n) {
  const Scratch<uint64_t> indices(perm.count);
  uint64_t *const begin = indices.data(), *const end = begin + perm.count;
  for (int64_t row = first_row; row < end_row; ++row) {
    read_rows(perm, {row, 1, 0, perm.count}, UINT64_MAX, begin);
    std::sort(begin, end);
    require(end[-1] < static_cast<uint64_t>(n), "perm must hold indices from 0 to ", n - 1,
            ", but row ", row, " has ", static_cast<int64_t>(end[-1]));
    if (const uint64_t* repeat = std::adjacent_find(begin, end); repeat != end) {
      refuse("perm must not repeat an index, but row ", row, " repeats ", *repeat);
    }
  }
}

// The sum of `bytes` flags, a multiple of the vector size, which are left cleared.
int64_t count_and_clear(uint8_t* flags, int64_t bytes) {
  constexpr int64_t kBytesWithoutOverflow = 255 * kVectorBytes;
  int64_t total = 0;
  for (int64_t first = 0; first < bytes; first += kBytesWithoutOverflow) {
    Vec<uint8_t> sums{};
    for (int64_t i = first; i < std::min(bytes, first + kBytesWithoutOverflow); i += kVectorBytes) {
      sums += load<Vec<uint8_t>>(flags + i);
      store(flags + i, Vec<uint8_t>{});
    }
    uint32_t sum = 0;
    for (int lane = 0; lane < kVectorBytes; ++lane) sum += sums[lane];
    total += sum;
  }
  return total;
}

// Flags each index of a tile of rows, with no branch or dependent load, then counts the flags.
// An index out of range lands in a spare slot, which is not counted.
template <typename Index>
void check_by_marking(const IndexRows& perm, int64_t begin, int64_t end, int64_t n) {
  const int64_t pitch = n + 1, count = perm.count;
  const int64_t tile_rows =
      std::clamp<int64_t>(std::min(kIndicesPerTile / count, (16 << 10) / pitch), 1, end - begin);
  const int64_t bytes = round_up(tile_rows * pitch, kVectorBytes);
  const Scratch<uint8_t> flags(bytes);
  std::memset(flags.data(), 0, bytes);
  Index tile[kIndicesPerTile];
  for (int64_t row = begin; row < end; row += tile_rows) {
    const int64_t rows = std::min(tile_rows, end - row);
    for (int64_t first = 0; first < count; first += kIndicesPerTile) {
      const int64_t width = std::min(kIndicesPerTile, count - first);
      read_rows(perm, {row, rows, first, width}, n, tile);
      uint8_t* own = flags.data();
      for (const Index* index = tile; index < tile + rows * width; index += width, own += pitch) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < width; ++i) own[index[i]] = 1;
        own[n] = 0;
      }
    }
    if (count_and_clear(flags.data(), bytes) != rows * count)
      check_by_sorting(perm, row, row + rows, n);
  }
}

}  // namespace

void check_permutations(const IndexRows& perm, int64_t n) {
  if (perm.count == 0) return;
  constexpr int64_t kMostFlagsPerIndex = 512;
  const auto check = n / kMostFlagsPerIndex > perm.count ? check_by_sorting
                     : n <= kLongestNarrowRow            ? check_by_marking<uint32_t>
                                                         : check_by_marking<uint64_t>;
  parallel_for(perm.rows, ceil_div(8192, perm.count),
               [&](int64_t begin, int64_t end) { check(perm, begin, end, n); });
}

}  // namespace batchops::cpu
