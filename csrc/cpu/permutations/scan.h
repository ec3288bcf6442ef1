// One pass over stored rows of indices, which checks each index and hands it on.
#pragma once

#include <optional>
#include <vector>

#include "cpu/permutations/seen.h"
#include "cpu/permutations/stored.h"

namespace batchops::cpu {

// A loop over a shorter row costs more than its body.
constexpr int64_t kShortestScannedRow = 6;

// Threads that scatter to one line fight over it, unless it is too large for their caches anyway.
constexpr int64_t kShortestSharedScatter = 8 << 20;

template <typename Index>
struct PackedRows {
  const Index* data;
  int64_t step;

  PackedRows from(int64_t row) const { return {data + row * step, step}; }
};

// Calls `visit` with the rows if they can be scanned as they lie, and returns whether they can.
template <typename Visit>
bool visit_packed_rows(const IndexRows& perm, int64_t n, const Visit& visit) {
  const int64_t bytes = visit_integer_type(perm.type, [](auto zero) { return sizeof(zero); });
  const int64_t depth = perm.entries.depth();
  const Axis run = perm.entries.innermost();
  const bool has_one_step = depth <= 1 || (depth == 2 && run.size == perm.count);
  if (!has_one_step || run.src != bytes || reinterpret_cast<intptr_t>(perm.data) % bytes != 0)
    return false;
  const auto as = [&]<typename Index>(Index) {
    visit(PackedRows<Index>{reinterpret_cast<const Index*>(perm.data),
                            perm.entries.offsets(perm.count).src / bytes});
    return true;
  };
  // Read as unsigned, a negative index is out of range.
  return bytes == 8 ? as(uint64_t{}) : bytes == 4 && n <= kLongestNarrowRow && as(uint32_t{});
}

// Throws an error that says what is wrong with the first bad row of these.
[[noreturn]] void refuse_rows(const IndexRows& perm, int64_t begin, int64_t end, int64_t n);

// Stops at an index that is out of range, which leaves the set short. Its own function, so that
// everything stays in registers.
template <typename Index, typename Mark, typename Uses>
__attribute__((noinline)) void scan_slice(const PackedRows<Index> rows, const RowSlice slice,
                                          const uint64_t n, Mark mark, const Uses use_for_row) {
  const int64_t end = slice.first + slice.count;
  for (int64_t row = 0; row < slice.rows; ++row, mark.next_row()) {
    const Index* const indices = rows.from(row).data;
    const auto use = use_for_row(slice.first_row + row);
    const auto step = [&](int64_t i) __attribute__((always_inline)) {
      const uint64_t index = indices[i];
      if (index >= n) [[unlikely]]
        return false;
      use(i, index);
      mark(index);
      return true;
    };
    int64_t i = slice.first;
    for (; i + 4 <= end; i += 4) {
      if (!(step(i) && step(i + 1) && step(i + 2) && step(i + 3))) return;
    }
    for (; i < end; ++i) {
      if (!step(i)) return;
    }
  }
}

// Calls use_for_row(row)(i, index) for each index below `n`, and throws unless `Seen` finds that
// those of each row are all there and distinct.
template <typename Seen, typename Index, typename Uses>
struct Scan {
  const IndexRows& perm;
  PackedRows<Index> indices;
  int64_t n;
  Uses use_for_row;

  void run(bool may_share_rows) const {
    constexpr int64_t kIndicesPerThread = 8192;
    if constexpr (requires(Seen seen) { seen.add_all(seen); }) {
      constexpr int64_t kMostParts = 8;  // each has a set of its own
      const int64_t threads = thread_count();
      const int64_t parts = std::min({threads, kMostParts, perm.count / (2 * kIndicesPerThread)});
      const bool repays_merging = std::is_same_v<Seen, Unchecked> || n / 32 <= perm.count;
      if (may_share_rows && repays_merging && parts > 1 && perm.rows % threads != 0 &&
          perm.rows < 2 * parts)
        return share_each_row(parts);
    }
    parallel_for(perm.rows, ceil_div(kIndicesPerThread, perm.count + 4),
                 [&](int64_t begin, int64_t end) { scan_whole_rows(begin, end); });
  }

 private:
  void require_distinct(Seen& seen, int64_t begin, int64_t end) const {
    if constexpr (!std::is_same_v<Seen, Unchecked>) {
      if (seen.take_count() != (end - begin) * perm.count) refuse_rows(perm, begin, end, n);
    }
  }

  void scan_whole_rows(int64_t begin, int64_t end) const {
    const int64_t count = perm.count;
    Seen seen(n, count, end - begin);
    for (int64_t first = begin; first < end; first += seen.rows()) {
      const int64_t last = std::min(first + seen.rows(), end);
      scan_slice(indices.from(first), {first, last - first, 0, count}, n, seen.marker(),
                 use_for_row);
      require_distinct(seen, first, last);
    }
  }

  void share_each_row(int64_t parts) const {
    const int64_t count = perm.count;
    for (int64_t row = 0; row < perm.rows; ++row) {
      std::vector<std::optional<Seen>> seen(parts);
      parallel_for(parts, 1, [&](int64_t part, int64_t end) {
        for (; part < end; ++part) {
          const int64_t first = count * part / parts, last = count * (part + 1) / parts;
          scan_slice(indices.from(row), {row, 1, first, last - first}, n,
                     seen[part].emplace(n, count, 1).marker(), use_for_row);
        }
      });
      for (int64_t part = 1; part < parts; ++part) seen[0]->add_all(*seen[part]);
      require_distinct(*seen[0], row, row + 1);
    }
  }
};

template <typename Seen, typename Index, typename Uses>
void scan_rows(const IndexRows& perm, PackedRows<Index> indices, int64_t n, bool may_share_rows,
               Uses use_for_row) {
  Scan<Seen, Index, Uses>{perm, indices, n, use_for_row}.run(may_share_rows);
}

}  // namespace batchops::cpu
