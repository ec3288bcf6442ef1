#include "cpu/permutations/masks.h"

#include "cpu/permutations/mask_lanes.h"
#include "cpu/permutations/scan.h"

namespace batchops::cpu {

#if defined(__AVX2__)
namespace {

using namespace masks;

// Every index is shifted once for each word of the mask, so past this fingerprints are quicker.
constexpr int kMostWords = 3 * kVectorBytes / 32;

template <int Words, typename Index>
bool along_rows(const Index* row, int64_t row_step, int64_t rows, int64_t n) {
  RowChecker<Words> checker(n);
  for (; rows > 0; --rows, row += row_step) checker.add(row);
  return checker.all_were_permutations();
}

// The lanes hold one index of each of several neighbouring rows.
template <typename Index>
bool across_rows(const Index* first_row, int64_t step, int64_t rows, int64_t n) {
  constexpr int kVectors = 32;  // a stretch that is long enough for the hardware to fetch ahead
  const Masks ones = splat<uint64_t>(1), spare = splat(spare_bits(n));
  Masks in_every_row = ~Masks{};
  int64_t row = 0;
  while (const int64_t vectors = std::min<int64_t>((rows - row) / kCount, kVectors)) {
    Masks masks[kVectors];
    std::fill_n(masks, vectors, spare);
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t v = 0; v < vectors; ++v)
        masks[v] |= shifted(ones, read(first_row + i * step + row + v * kCount));
    }
    for (int64_t v = 0; v < vectors; ++v) in_every_row &= masks[v];
    row += vectors * kCount;
  }
  const FirstLanes tail(rows - row);
  Masks masks = spare | (tail.ones - 1);
  for (int64_t i = 0; row < rows && i < n; ++i)
    masks |= shifted(ones, tail.read(first_row + i * step + row));
  return is_full(in_every_row & (row < rows ? masks : ~Masks{}));
}

template <typename Index, int Words = 1>
bool are_permutations(SpacedRows<Index, int64_t> indices, int64_t rows, int64_t n) {
  if constexpr (Words < kMostWords) {
    if (n > 64 * Words) return are_permutations<Index, Words + 1>(indices, rows, n);
  }
  return indices.step == 1 ? along_rows<Words>(indices.data, indices.row_step, rows, n)
                           : across_rows(indices.data, indices.step, rows, n);
}

}  // namespace

bool suits_masks(const IndexRows& perm, int64_t n) {
  const Axis rows = perm.starts.innermost();
  const bool has_packed_columns = rows.src == perm.index_bytes() && rows.size >= kCount;
  return perm.count == n && n <= (perm.has_packed_rows() ? 64 * kMostWords : 64) &&
         (perm.has_packed_rows() || has_packed_columns) && visit_scanned_type(perm, n, [](auto) {});
}

void check_by_masks(const IndexRows& perm, int64_t begin, int64_t end) {
  const int64_t n = perm.count, step = perm.step / perm.index_bytes();
  visit_scanned_type(perm, n, [&]<typename Index>(Index) {
    perm.starts.for_each_run(begin, end - begin, [&](int64_t done, Offsets start, Axis run) {
      if (!are_permutations(rows_of_run<Index>(perm, start, run, step), run.size, n))
        refuse_rows(perm, begin + done, begin + done + run.size, n);
    });
  });
}

#else

bool suits_masks(const IndexRows&, int64_t) { return false; }

void check_by_masks(const IndexRows&, int64_t, int64_t) {}

#endif

}  // namespace batchops::cpu
