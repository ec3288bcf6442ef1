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

template <typename Position>
struct PositionWriter {
  Position* row;
  int64_t n, first_position;

  void start_row() const {}
  void operator()(int64_t i, uint64_t index) const { row[index] = first_position + i; }
  void next_row() { row += n; }
};

template <typename Position, typename Index>
void scatter_positions(Position* positions, SpacedRows<Index> indices, RowSlice slice, int64_t n,
                       int64_t first_position) {
  scan_slice(indices, slice, n, Unchecked::marker(0),
             PositionWriter<Position>{positions, n, first_position});
}

// `slice` is whole rows that fit a tile, or a part of one row.
template <typename Position>
void scatter_positions(Position* positions, const IndexRows& perm, RowSlice slice) {
  const int64_t n = perm.count, end = slice.first + slice.count;
  const bool done =
      perm.has_packed_rows() && visit_scanned_type(perm, n, [&]<typename Index>(Index) {
        const auto scatter_run = [&](int64_t row, Offsets start, Axis run) {
          scatter_positions(positions + row * n, rows_of_run<Index>(perm, start, run, Known<1>{}),
                            {0, run.size, slice.first, slice.count}, n, 0);
        };
        perm.starts.for_each_run(slice.first_row, slice.rows, scatter_run);
      });
  for (int64_t first = slice.first; !done && first < end; first += kIndicesPerTile) {
    const int64_t count = std::min(kIndicesPerTile, end - first);
    Position tile[kIndicesPerTile];
    read_rows(perm, {slice.first_row, slice.rows, first, count}, n, tile);
    scatter_positions(positions, SpacedRows<Position>{tile, count}, {0, slice.rows, 0, count}, n,
                      first);
  }
}

// Positions are scattered to scratch, where they take half the cache that int64 would.
template <typename Position>
void invert_rows(const IndexRows& perm, int64_t begin, int64_t end, void* out) {
  constexpr Position kUnnamed = ~Position{0};
  constexpr int64_t kShortestSharedPass = 32 << 10;
  const int64_t n = perm.count;
  const int64_t tile_rows = std::clamp<int64_t>(kIndicesPerTile / 2 / n, 1, end - begin);
  const Scratch<Position> scratch(tile_rows * n);
  Position* const positions = scratch.data();
  const bool share_row = perm.rows == 1;
  const bool share_scatter = share_row && n * int64_t{sizeof(Position)} >= kShortestSharedScatter;

  for (int64_t row = begin; row < end; row += tile_rows) {
    const int64_t rows = std::min(tile_rows, end - row), size = rows * n;
    const int64_t grain = share_row ? kShortestSharedPass : size;
    parallel_for(size, grain, [&](int64_t first, int64_t last) {
      std::fill(positions + first, positions + last, kUnnamed);
    });
    parallel_for(n, share_scatter ? grain : n, [&](int64_t first, int64_t last) {
      scatter_positions(positions, perm, {row, rows, first, last - first});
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

}  // namespace

void invert(const IndexRows& perm, void* out) {
  if (perm.count == 0) return;
  const auto invert_some =
      perm.count <= kLongestNarrowRow ? invert_rows<uint32_t> : invert_rows<uint64_t>;
  parallel_for(perm.rows, ceil_div(8192, perm.count + 4),
               [&](int64_t begin, int64_t end) { invert_some(perm, begin, end, out); });
}

}  // namespace batchops::cpu
