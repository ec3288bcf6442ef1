// Checks that stored rows are permutations, or the starts of permutations.
#include <bit>

#include "cpu/permutations/kernels.h"
#include "cpu/permutations/stored.h"

namespace batchops::cpu {
namespace {

// Slow, and only to name the fault that another check has found.
void name_fault(const IndexRows& perm, int64_t first_row, int64_t end_row, int64_t n) {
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
template <typename Index>
void check_by_marking(const IndexRows& perm, int64_t begin, int64_t end, int64_t n) {
  constexpr int64_t kCachedFlags = 16 << 10;
  const int64_t count = perm.count, width = std::min(count, kIndicesPerTile);
  const int64_t tile_rows =
      std::clamp<int64_t>(std::min(kIndicesPerTile / count, kCachedFlags / n), 1, end - begin);
  // An index out of range goes to a spare flag, which is not counted.
  const Index spare = round_up(tile_rows * n, kVectorBytes);
  const Scratch<uint8_t> flags(spare + 1);
  std::memset(flags.data(), 0, spare);
  Index tile[kIndicesPerTile], row_starts[kIndicesPerTile];
  for (int64_t row = 0; row < tile_rows; ++row)
    std::fill_n(row_starts + row * width, width, row * n);

  for (int64_t row = begin; row < end; row += tile_rows) {
    const int64_t rows = std::min(tile_rows, end - row);
    for (int64_t first = 0; first < count; first += width) {
      const RowSlice slice{row, rows, first, std::min(width, count - first)};
      const int64_t size = rows * slice.count;
      read_rows(perm, slice, n, tile);
      for (int64_t i = 0; i < size; ++i)
        tile[i] = tile[i] == Index(n) ? spare : tile[i] + row_starts[i];
      uint8_t* const marks = flags.data();
#pragma GCC unroll 8
      for (int64_t i = 0; i < size; ++i) marks[tile[i]] = 1;
    }
    if (count_and_clear(flags.data(), spare) != rows * count) name_fault(perm, row, row + rows, n);
  }
}

// For a few indices out of many: a hash table, sparse enough that probes rarely collide.
template <typename Index>
void check_by_hashing(const IndexRows& perm, int64_t begin, int64_t end, int64_t n) {
  const int64_t count = perm.count,
                tile_rows = std::clamp<int64_t>(kIndicesPerTile / count, 1, end - begin);
  const int bits = std::bit_width(static_cast<uint64_t>(12 * count));
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  const Scratch<Index> table(mask + 1), tile(tile_rows * count);
  const Index empty = ~Index{0};
  for (int64_t row = begin; row < end; ++row) {
    const int64_t in_tile = (row - begin) % tile_rows;
    if (in_tile == 0)
      read_rows(perm, {row, std::min(tile_rows, end - row), 0, count}, n, tile.data());
    std::fill_n(table.data(), mask + 1, empty);
    for (const Index index : std::span(tile.data() + in_tile * count, count)) {
      uint64_t slot = index * uint64_t{0x9E3779B97F4A7C15} >> (64 - bits);
      while (table[slot] != empty && table[slot] != index) slot = (slot + 1) & mask;
      if (table[slot] == index || index == Index(n)) return name_fault(perm, row, row + 1, n);
      table[slot] = index;
    }
  }
}

template <typename Index>
void check_rows(const IndexRows& perm, int64_t n) {
  constexpr int64_t kMostFlagsPerIndex = 96;
  const auto check =
      n / kMostFlagsPerIndex > perm.count ? check_by_hashing<Index> : check_by_marking<Index>;
  parallel_for(perm.rows, ceil_div(8192, perm.count),
               [&](int64_t begin, int64_t end) { check(perm, begin, end, n); });
}

}  // namespace

void check_permutations(const IndexRows& perm, int64_t n) {
  if (perm.count == 0) return;
  n <= kLongestNarrowRow ? check_rows<uint32_t>(perm, n) : check_rows<uint64_t>(perm, n);
}

}  // namespace batchops::cpu
