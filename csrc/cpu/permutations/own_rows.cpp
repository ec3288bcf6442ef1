#include "cpu/permutations/own_rows.h"

#include "cpu/permutations/cells.h"
#include "cpu/permutations/fetch.h"
#include "cpu/permutations/kernels.h"
#include "cpu/permutations/registers.h"
#include "cpu/permutations/scan.h"

namespace batchops::cpu {
namespace {

// Past this, marks would take the room in the store queue that hides a scatter's cache misses.
constexpr int64_t kLongestMarkedScatter = 256 << 10;

int64_t indexed_line_bytes(const PermutePlan& plan, bool scatter) {
  return plan.n * (scatter ? plan.entries.innermost().dst : plan.entries.innermost().src);
}

template <typename Seen, typename Word, bool Scatter, typename Index>
void move_words(const PermutePlan& plan, const IndexRows& perm, PackedRows<Index> indices) {
  const Axis lines = plan.groups.innermost(), entries = plan.entries.innermost();
  const int64_t line_bytes = indexed_line_bytes(plan, Scatter);
  constexpr auto kIndexed = Scatter ? &Axis::dst : &Axis::src;
  const LineFetcher fetch(plan.n, plan.k, lines.*kIndexed, entries.*kIndexed);
  const bool may_share_rows = !Scatter || line_bytes >= kShortestSharedScatter;
  const auto scan = [&](auto dst_step, auto src_step) {
    const auto move_for_row = [=, dst = plan.dst, src = plan.src](int64_t row) {
      char* const to = dst + row * lines.dst;
      const char* const from = src + row * lines.src;
      fetch(row, Scatter ? to : from);
      return [=](int64_t i, int64_t index) {
        WordCopy<Word>{}(to + (Scatter ? index : i) * dst_step,
                         from + (Scatter ? i : index) * src_step);
      };
    };
    scan_rows<Seen>(perm, indices, plan.n, may_share_rows, move_for_row);
  };
  constexpr std::integral_constant<int64_t, sizeof(Word)> kPacked;  // folds into the addressing
  entries.is_packed(kPacked) ? scan(kPacked, kPacked) : scan(entries.dst, entries.src);
}

bool suits(const PermutePlan& plan, bool scatter, bool check) {
  const Axis lines = plan.groups.innermost(), entries = plan.entries.innermost();
  // A short or narrow source stays cached until the neighbouring lines have read it too.
  const bool source_is_spread = lines.src != 0 && lines.src < entries.src &&
                                plan.n > kLongestUnstagedLine && entries.src > 16;
  const bool interleaved = lines.size > 1 && (lines.dst < entries.dst || source_is_spread);
  const bool registers_are_faster =
      !scatter && !check && fits_registers(plan.n, entries, plan.cell);
  return !plan.is_empty && !plan.in_place && plan.k >= kShortestScannedRow &&
         plan.repeats.size() == 1 && plan.cell.is_word() && plan.groups.depth() <= 1 &&
         plan.entries.depth() <= 1 && !interleaved && !registers_are_faster;
}

}  // namespace

bool permute_by_own_rows(const PermutePlan& plan, const IndexRows& perm, bool scatter, bool check) {
  if (!suits(plan, scatter, check)) return false;
  return visit_packed_rows(perm, plan.n, [&](auto indices) {
    const bool check_on_the_way =
        check && SeenFlags::suits(plan.n, plan.k, perm.rows) &&
        !(scatter && indexed_line_bytes(plan, scatter) > kLongestMarkedScatter);
    if (check && !check_on_the_way) check_permutations(perm, plan.n);
    visit_word_type(plan.cell.piece_bytes, [&]<typename Word>(Word) {
      const auto move = [&]<typename Seen>() {
        scatter ? move_words<Seen, Word, true>(plan, perm, indices)
                : move_words<Seen, Word, false>(plan, perm, indices);
      };
      check_on_the_way ? move.template operator()<SeenFlags>()
                       : move.template operator()<Unchecked>();
    });
  });
}

}  // namespace batchops::cpu
