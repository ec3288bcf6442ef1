// Inverts stored permutations. A place that no index names shows that a row is not one.
#include "cpu/permutations/kernels.h"
#include "cpu/permutations/scan.h"

namespace batchops::cpu {
namespace {

template <typename Out, typename Position>
Position copy_and_find_largest(Out* __restrict to, const Position* from, int64_t count) {
  Position largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, from[i]);
    to[i] = from[i];
  }
  return largest;
}

// Positions are scattered to scratch, where they take half the cache that int64 would.
template <typename Position, typename Index>
void invert_rows(const IndexRows& perm, PackedRows<Index> indices, int64_t begin, int64_t end,
                 bool share_rows, void* out) {
  constexpr Position kUnnamed = ~Position{0};
  constexpr int64_t kShortestSharedPass = 32 << 10;
  const int64_t n = perm.count;
  const int64_t tile_rows = std::clamp<int64_t>(kIndicesPerTile / 2 / n, 1, end - begin);
  const Scratch<Position> scratch(tile_rows * n);
  Position* const positions = scratch.data();
  const auto place = [=](int64_t row) {
    return [to = positions + row * n](int64_t i, uint64_t index) { to[index] = i; };
  };

  for (int64_t row = begin; row < end; row += tile_rows) {
    const int64_t rows = std::min(tile_rows, end - row), size = rows * n;
    const int64_t grain = share_rows ? kShortestSharedPass : size;
    parallel_for(size, grain, [&](int64_t first, int64_t last) {
      std::fill(positions + first, positions + last, kUnnamed);
    });
    const bool share_scatter =
        share_rows && n * int64_t{sizeof(Position)} >= kShortestSharedScatter;
    parallel_for(n, share_scatter ? grain : n, [&](int64_t first, int64_t last) {
      scan_slice(indices.from(row), {0, rows, first, last - first}, n, Unchecked::marker(), place);
    });
    parallel_for(size, grain, [&](int64_t first, int64_t last) {
      visit_integer_type(perm.type, [&]<typename Out>(Out) {
        Out* const to = static_cast<Out*>(out) + row * n;
        if (copy_and_find_largest(to + first, positions + first, last - first) == kUnnamed)
          refuse_rows(perm, row, row + rows, n);
      });
    });
  }
}

template <typename Index>
void invert_packed(const IndexRows& perm, PackedRows<Index> indices, void* out) {
  const auto invert =
      perm.count <= kLongestNarrowRow ? invert_rows<uint32_t, Index> : invert_rows<uint64_t, Index>;
  if (perm.rows == 1) return invert(perm, indices, 0, 1, /*share_rows=*/true, out);
  parallel_for(perm.rows, ceil_div(8192, perm.count + 4), [&](int64_t begin, int64_t end) {
    invert(perm, indices, begin, end, /*share_rows=*/false, out);
  });
}

}  // namespace

void invert(const IndexRows& perm, void* out) {
  if (perm.rows == 0 || perm.count == 0) return;
  const auto run = [&](auto indices) { invert_packed(perm, indices, out); };
  if (visit_packed_rows(perm, perm.count, run)) return;
  const Scratch<uint64_t> packed(perm.rows * perm.count);
  parallel_for(perm.rows, ceil_div(8192, perm.count), [&](int64_t begin, int64_t end) {
    read_rows(perm, {begin, end - begin, 0, perm.count}, perm.count,
              packed.data() + begin * perm.count);
  });
  run(PackedRows<uint64_t>{packed.data(), perm.count});
}

}  // namespace batchops::cpu
