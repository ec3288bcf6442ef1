// Writes rows of the stream to an index tensor.
#include <numeric>

#include "cpu/permutations/draw.h"
#include "cpu/permutations/kernels.h"
#include "cpu/permutations/sort.h"

namespace batchops::cpu {
namespace {

constexpr int64_t kEntriesPerThread = 4096;

template <typename Index>
class RowWriter {
 public:
  // A sorted row has to be drawn whole; others go a tile at a time.
  explicit RowWriter(const RandpermPlan& plan)
      : plan_(plan),
        tile_rows_(std::min(plan.lengths ? 1 : rows_per_tile(plan.k), plan.rows)),
        tile_count_(plan.sort ? plan.k : std::min(plan.k, kIndicesPerTile)),
        tile_(tile_rows_ * tile_count_ + kIndexSlack) {}

  // `part` is whole rows, or a part of one row.
  void write(RowSlice part) {
    for (int64_t row = 0; row < part.rows; row += tile_rows_) {
      for (int64_t entry = 0; entry < part.count; entry += tile_count_) {
        const RowSlice slice{part.first_row + row, std::min(tile_rows_, part.rows - row),
                             part.first + entry, std::min(tile_count_, part.count - entry)};
        draw(slice);
        visit_integer_type(plan_.type, [&]<typename Out>(Out) {
          std::copy_n(tile_.data(), slice.rows * slice.count,
                      static_cast<Out*>(plan_.out) + slice.first_row * plan_.k + slice.first);
        });
      }
    }
  }

 private:
  void draw(RowSlice slice) {
    const int64_t length = plan_.lengths ? plan_.lengths[slice.first_row] : plan_.n;
    const int64_t drawn = std::clamp<int64_t>(length - slice.first, 0, slice.count);
    if (drawn > 0) draw_shuffled({slice.first_row, slice.rows, slice.first, drawn}, length);
    std::iota(tile_.data() + drawn, tile_.data() + slice.count, Index(slice.first + drawn));
  }

  void draw_shuffled(RowSlice slice, int64_t length) {
    if (sizeof(Index) > sizeof(uint32_t) && length <= kLongestShortRow) {
      uint32_t narrow[kLongestShortRow + kIndexSlack];
      draw_rows(plan_.stream, length, slice, narrow);
      std::copy_n(narrow, slice.count, tile_.data());
    } else {
      draw_rows(plan_.stream, length, slice, tile_.data());
    }
    for (int64_t row = 0; plan_.sort && row < slice.rows; ++row) {
      sorter_.sort(tile_.data() + row * slice.count, slice.count, length);
    }
  }

  const RandpermPlan& plan_;
  const int64_t tile_rows_, tile_count_;
  const Scratch<Index> tile_;
  SampleSorter<Index> sorter_;
};

// Short rows with `lengths`. Those of one length are drawn together, to fill the vector lanes.
template <typename Out>
void write_ragged_rows(const RandpermPlan& plan, int64_t begin, int64_t end) {
  constexpr int64_t kRowsAtOnce = 4096;
  const int64_t n = plan.n, k = plan.k, tile_rows = rows_per_tile(k);
  const Scratch<uint32_t> tile(tile_rows * k + kIndexSlack);
  SampleSorter<uint32_t> sorter;
  int64_t by_length[kRowsAtOnce], ends[kLongestShortRow + 2];
  Stream stream = plan.stream;
  stream.chosen_rows = by_length;
  Out* const out = static_cast<Out*>(plan.out);

  for (int64_t first = begin; first < end; first += kRowsAtOnce) {
    const int64_t last = std::min(first + kRowsAtOnce, end);
    std::fill_n(ends, n + 2, 0);
    for (int64_t row = first; row < last; ++row) ++ends[plan.lengths[row] + 1];
    std::partial_sum(ends, ends + n + 1, ends);
    for (int64_t row = first; row < last; ++row) by_length[ends[plan.lengths[row]]++] = row;

    for (int64_t length = 0, done = 0; length <= n; ++length) {
      const int64_t drawn = std::min(k, length);
      while (done < ends[length]) {
        const int64_t rows = std::min(tile_rows, ends[length] - done);
        if (drawn > 0) draw_short_rows(stream, length, {done, rows, 0, drawn}, tile.data());
        for (int64_t i = 0; i < rows; ++i, ++done) {
          uint32_t* const entries = tile.data() + i * drawn;
          if (plan.sort && drawn > 0) sorter.sort(entries, drawn, length);
          Out* const row = out + by_length[done] * k;
          std::iota(std::copy_n(entries, drawn, row), row + k, Out(drawn));
        }
      }
    }
  }
}

template <typename Index>
void write_rows(const RandpermPlan& plan) {
  const int64_t k = plan.k;
  if (k <= kLongestShortRow || plan.sort) {
    // A row has a fixed cost of about eight entries.
    parallel_for(plan.rows, ceil_div(kEntriesPerThread, k + 8), [&](int64_t begin, int64_t end) {
      if (!plan.lengths || plan.n > kLongestShortRow)
        return RowWriter<Index>(plan).write({begin, end - begin, 0, k});
      visit_integer_type(plan.type,
                         [&]<typename Out>(Out) { write_ragged_rows<Out>(plan, begin, end); });
    });
    return;
  }
  parallel_for(plan.rows * k, kEntriesPerThread, [&](int64_t begin, int64_t end) {
    RowWriter<Index> writer(plan);
    while (begin < end) {
      const int64_t count = std::min(end - begin, k - begin % k);
      writer.write({begin / k, 1, begin % k, count});
      begin += count;
    }
  });
}

}  // namespace

void check_lengths(const int64_t* lengths, int64_t rows, int64_t n) {
  for (int64_t row = 0; row < rows; ++row) {
    require(0 <= lengths[row] && lengths[row] <= n, "lengths must be between 0 and n = ", n,
            ", but row ", row, " has ", lengths[row]);
  }
}

void randperm(const RandpermPlan& plan) {
  if (plan.rows == 0 || plan.k == 0) return;
  plan.n <= kLongestNarrowRow ? write_rows<uint32_t>(plan) : write_rows<uint64_t>(plan);
}

}  // namespace batchops::cpu
