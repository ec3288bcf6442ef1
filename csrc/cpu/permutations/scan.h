// One pass over stored rows of indices, which checks each index and hands it on.
#pragma once

#include <array>
#include <optional>

#include "cpu/permutations/seen.h"
#include "cpu/permutations/stored.h"

namespace batchops::cpu {

// A loop over a shorter row costs more than its body.
constexpr int64_t kShortestScannedRow = 6;

// Threads that scatter to one line fight over it, unless it is too large for their caches anyway.
constexpr int64_t kShortestSharedScatter = 8 << 20;

// Indices are read, checked and handed on this many at a time.
constexpr int kScanBlock = 4;
using IndexBlock = std::array<uint64_t, kScanBlock>;

// A step that is known when compiling folds into the addressing.
template <int64_t Step>
using Known = std::integral_constant<int64_t, Step>;

// Evenly spaced rows of indices. Both steps count indices.
template <typename Index, typename Step = Known<1>>
struct SpacedRows {
  const Index* data;
  int64_t row_step;
  Step step{};
};

// The rows of one run of `perm.starts`.
template <typename Index, typename Step>
SpacedRows<Index, Step> rows_of_run(const IndexRows& perm, Offsets start, Axis run, Step step) {
  return {reinterpret_cast<const Index*>(perm.data + start.src), run.src / int64_t{sizeof(Index)},
          step};
}

// Calls `visit` with a zero of the type that the indices can be read as where they lie, and returns
// whether there is one.
template <typename Visit>
bool visit_scanned_type(const IndexRows& perm, int64_t n, const Visit& visit) {
  const int64_t bytes = perm.index_bytes();
  if (reinterpret_cast<intptr_t>(perm.data) % bytes != 0) return false;
  // Read as unsigned, a negative index is out of range.
  if (bytes == 8) return visit(uint64_t{}), true;
  if (bytes == 4 && n <= kLongestNarrowRow) return visit(uint32_t{}), true;
  return false;
}

// Throws an error that says what is wrong with the first bad row of these.
[[noreturn]] void refuse_rows(const IndexRows& perm, int64_t begin, int64_t end, int64_t n);

// What is done with the indices. A use serves one row until it is moved on, and takes each index
// with its position, or a whole block of them with the position of the first.
struct NoUse {
  NoUse at_row(int64_t) const { return {}; }
  void start_row() const {}
  void operator()(int64_t, uint64_t) const {}
  void next_row() const {}
};

// Marks and uses each index of the slice, whose first row is the first of `rows`. Stops at an index
// that is out of range, and returns false. Its own function, so that everything stays in registers.
template <typename Rows, typename Mark, typename Use>
__attribute__((noinline)) bool scan_slice(const Rows rows, const RowSlice slice, const uint64_t n,
                                          const Mark first_mark, const Use first_use) {
  constexpr bool kTakesBlocks = requires { first_use(0, IndexBlock{}); };
  constexpr bool kMarksRows = requires { first_mark.all_were_permutations(); };
  Mark mark = first_mark;
  Use use = first_use;
  const int64_t end = slice.first + slice.count, blocks_end = end - slice.count % kScanBlock;
  const auto* row = rows.data;
  for (int64_t left = slice.rows; left > 0; --left) {
    use.start_row();
    if constexpr (kMarksRows) mark.add(row);
    int64_t i = slice.first;
    const auto scan_block = [&]() __attribute__((always_inline)) {
      IndexBlock block;
#pragma GCC unroll 8
      for (int j = 0; j < kScanBlock; ++j) {
        if ((block[j] = row[(i + j) * rows.step]) >= n) [[unlikely]]
          return false;
        mark(block[j]);
        if constexpr (!kTakesBlocks) use(i + j, block[j]);
      }
      if constexpr (kTakesBlocks) use(i, block);
      i += kScanBlock;
      return true;
    };
    if ((slice.count & kScanBlock) && !scan_block()) return false;
    while (i < blocks_end) {
      if (!(scan_block() && scan_block())) return false;
    }
#pragma GCC unroll 1
    for (; i < end; ++i) {
      const uint64_t index = row[i * rows.step];
      if (index >= n) [[unlikely]]
        return false;
      mark(index);
      use(i, index);
    }
    row += rows.row_step, mark.next_row(), use.next_row();
  }
  if constexpr (kMarksRows) return mark.all_were_permutations();
  return true;
}

// Marks one block of indices, from `first`, of each of `count` rows that share cache lines.
template <typename Rows, typename Mark>
__attribute__((noinline)) bool mark_across(const Rows rows, int64_t count, int64_t first,
                                           const uint64_t n, const Mark first_mark) {
  Mark mark = first_mark;
  for (const auto* block = rows.data + first * rows.step; count > 0; --count) {
#pragma GCC unroll 8
    for (int j = 0; j < kScanBlock; ++j) {
      const uint64_t index = block[j * rows.step];
      if (index >= n) [[unlikely]]
        return false;
      mark(index);
    }
    block += rows.row_step, mark.next_row();
  }
  return true;
}

// Hands `use` each index below `n`, and throws unless `Seen` finds that
// those of each row are all there and distinct.
template <typename Seen, typename Index, typename Step, typename Use>
struct Scan {
  const IndexRows& perm;
  int64_t first_row, row_count;
  Step step;
  int64_t n;
  Use use;

  void run(bool may_share_rows) const {
    constexpr int64_t kIndicesPerThread = 8192;
    if constexpr (requires(Seen seen) { seen.add_all(seen); }) {
      const int64_t threads = thread_count(), bands = ceil_div(row_count, least_rows());
      const int64_t band_indices = perm.count * std::min(row_count, least_rows());
      const int64_t parts = std::min({threads, kMostParts, band_indices / (2 * kIndicesPerThread)});
      const bool repays_merging = std::is_same_v<Seen, Unchecked> || n / 32 <= perm.count;
      const bool divides = row_count % (threads * least_rows()) == 0;
      if (may_share_rows && repays_merging && parts > 1 && !divides && bands < 2 * parts)
        return share_each_row(parts);
    }
    parallel_for(
        row_count, ceil_div(kIndicesPerThread, perm.count + 4),
        [&](int64_t begin, int64_t end) { scan_whole_rows(first_row + begin, first_row + end); });
  }

 private:
  static constexpr int64_t kMostParts = 8;  // each has a set of its own

  // Rows that share cache lines are scanned side by side, a block of each at a time. They are
  // only ever checked, never used.
  bool interleaves() const { return !std::is_same_v<Step, Known<1>> && perm.interleaves(); }
  int64_t least_rows() const { return interleaves() ? 32 : 1; }

  bool scan(Seen& seen, RowSlice slice) const {
    bool in_range = true;
    const int64_t end = slice.first + slice.count;
    const auto scan_run = [&](int64_t done, Offsets start, Axis run) {
      const auto rows = rows_of_run<Index>(perm, start, run, step);
      int64_t first = slice.first;
      if constexpr (!std::is_same_v<Step, Known<1>>) {
        for (; interleaves() && first + kScanBlock <= end; first += kScanBlock)
          in_range &= mark_across(rows, run.size, first, n, seen.marker(done));
      }
      const RowSlice rest{slice.first_row + done, run.size, first, end - first};
      in_range &= scan_slice(rows, rest, n, seen.marker(done), use.at_row(rest.first_row));
    };
    perm.starts.for_each_run(slice.first_row, slice.rows, scan_run);
    return in_range;
  }

  void require_valid(bool passed, Seen& seen, int64_t begin, int64_t end) const {
    if (std::is_same_v<Seen, Unchecked>) return;
    if constexpr (requires { seen.take_count(); })
      passed = passed && seen.take_count() == (end - begin) * perm.count;
    if (!passed) refuse_rows(perm, begin, end, n);
  }

  void scan_whole_rows(int64_t begin, int64_t end) const {
    Seen seen(n, perm.count, least_rows(), end - begin);
    for (int64_t first = begin; first < end; first += seen.rows()) {
      const int64_t last = std::min(first + seen.rows(), end);
      require_valid(scan(seen, {first, last - first, 0, perm.count}), seen, first, last);
    }
  }

  void share_each_row(int64_t parts) const {
    const int64_t count = perm.count, end_row = first_row + row_count;
    for (int64_t row = first_row, rows; row < end_row; row += rows) {
      std::array<std::optional<Seen>, kMostParts> seen;
      std::array<bool, kMostParts> in_range{};
      const int64_t most_rows = interleaves() ? end_row - row : 1;
      parallel_for(parts, 1, [&](int64_t part, int64_t end) {
        for (; part < end; ++part) {
          const int64_t first = count * part / parts, last = count * (part + 1) / parts;
          Seen& own = seen[part].emplace(n, count, least_rows(), most_rows);
          in_range[part] = scan(own, {row, own.rows(), first, last - first});
        }
      });
      for (int64_t part = 1; part < parts; ++part) {
        seen[0]->add_all(*seen[part]);
        in_range[0] &= in_range[part];
      }
      rows = seen[0]->rows();
      require_valid(in_range[0], *seen[0], row, row + rows);
    }
  }
};

template <typename Seen, typename Index, typename Step, typename Use>
void scan_rows(const IndexRows& perm, int64_t first_row, int64_t rows, Step step, int64_t n,
               bool may_share_rows, Use use) {
  Scan<Seen, Index, Step, Use>{perm, first_row, rows, step, n, use}.run(may_share_rows);
}

}  // namespace batchops::cpu
