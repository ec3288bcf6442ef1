// Checks that stored rows are permutations, or the starts of permutations.
#include "cpu/permutations/fingerprint.h"
#include "cpu/permutations/kernels.h"
#include "cpu/permutations/masks.h"
#include "cpu/permutations/scan.h"

namespace batchops::cpu {
namespace {

// Several rows are read into a tile, and then marked as if they were one.
template <typename Seen>
void check_tile_by_tile(const IndexRows& perm, int64_t begin, int64_t end, int64_t n) {
  constexpr int64_t kTile = 1024;
  const int64_t count = perm.count, width = std::min(count, kTile);
  Seen seen(n, count, 1, std::min(kTile / width, end - begin));
  uint64_t tile[kTile], row_starts[kTile];
  for (int64_t row = 0; row < seen.rows(); ++row)
    std::fill_n(row_starts + row * width, width, row * n);

  for (int64_t row = begin; row < end; row += seen.rows()) {
    const int64_t rows = std::min(seen.rows(), end - row);
    for (int64_t first = 0; first < count; first += width) {
      const RowSlice slice{row, rows, first, std::min(width, count - first)};
      const int64_t size = rows * slice.count;
      read_rows(perm, slice, n, tile);
      for (int64_t i = 0; i < size; ++i)
        tile[i] = tile[i] == uint64_t(n) ? UINT64_MAX : tile[i] + row_starts[i];
      scan_slice(SpacedRows<uint64_t>{tile, 0}, {0, 1, 0, size}, rows * n, seen.marker(0), NoUse{});
    }
    if (seen.take_count() != rows * count) refuse_rows(perm, row, row + rows, n);
  }
}

// Returns false, having done nothing, if the indices cannot be read where they lie.
template <typename Seen>
bool check_in_place(const IndexRows& perm, int64_t n) {
  return visit_scanned_type(perm, n, [&]<typename Index>(Index) {
    const auto scan = [&](auto step) {
      scan_rows<Seen, Index>(perm, 0, perm.rows, step, n, /*may_share_rows=*/true, NoUse{});
    };
    perm.has_packed_rows() ? scan(Known<1>{}) : scan(perm.step / perm.index_bytes());
  });
}

template <int Unit>
bool check_fingerprints(const IndexRows& perm, int64_t n) {
  return SeenFingerprints<Unit>::suits(n, perm.count) &&
         check_in_place<SeenFingerprints<Unit>>(perm, n);
}

template <typename Seen>
void check_rows(const IndexRows& perm, int64_t n) {
  if (perm.count >= kShortestScannedRow && check_in_place<Seen>(perm, n)) return;
  parallel_for(perm.rows, ceil_div(8192, perm.count),
               [&](int64_t begin, int64_t end) { check_tile_by_tile<Seen>(perm, begin, end, n); });
}

auto find_repeat(std::span<uint64_t> indices, int64_t n) {
  if (!SeenBits::suits(n, indices.size())) {
    std::ranges::sort(indices);
    return std::ranges::adjacent_find(indices);
  }
  std::vector<bool> seen(n);
  return std::ranges::find_if(indices, [&](uint64_t index) {
    seen[index].flip();
    return !seen[index];
  });
}

}  // namespace

void refuse_rows(const IndexRows& perm, int64_t begin, int64_t end, int64_t n) {
  const Scratch<uint64_t> scratch(perm.count);
  const std::span indices(scratch.data(), perm.count);
  for (int64_t row = begin; row < end; ++row) {
    read_rows(perm, {row, 1, 0, perm.count}, UINT64_MAX, indices.data());
    const uint64_t largest = std::ranges::max(indices);
    require(largest < static_cast<uint64_t>(n), "perm must hold indices from 0 to ", n - 1,
            ", but row ", row, " has ", static_cast<int64_t>(largest));
    if (const auto repeat = find_repeat(indices, n); repeat != indices.end())
      refuse("perm must not repeat an index, but row ", row, " repeats ", *repeat);
  }
  refuse("perm changed while it was read");
}

void check_permutations(const IndexRows& perm, int64_t n) {
  if (perm.count == 0 || perm.rows == 0) return;
  if (suits_masks(perm, n)) {
    return parallel_for(perm.rows, ceil_div(16384, n),
                        [&](int64_t begin, int64_t end) { check_by_masks(perm, begin, end); });
  }
  if (check_fingerprints<8>(perm, n) || check_fingerprints<1>(perm, n)) return;
  if (SeenFlags::suits(n, perm.count, perm.rows)) return check_rows<SeenFlags>(perm, n);
  SeenBits::suits(n, perm.count) ? check_rows<SeenBits>(perm, n) : check_rows<SeenHashes>(perm, n);
}

}  // namespace batchops::cpu
