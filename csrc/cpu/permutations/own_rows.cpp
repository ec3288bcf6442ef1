#include "cpu/permutations/own_rows.h"

#include "cpu/permutations/cells.h"
#include "cpu/permutations/fetch.h"
#include "cpu/permutations/fingerprint.h"
#include "cpu/permutations/kernels.h"
#include "cpu/permutations/mask_lanes.h"
#include "cpu/permutations/registers.h"
#include "cpu/permutations/scan.h"
#include "cpu/permutations/schedule.h"
#include "cpu/permutations/short_lines.h"

namespace batchops::cpu {
namespace {

// Past this, marks would take the room in the store queue that hides a scatter's cache misses.
constexpr int64_t kLongestMarkedScatter = 256 << 10;

// Past this, the line and the fingerprints' string push each other out of the first-level cache.
constexpr int64_t kLongestFingerprintedMove = 32 << 10;

// Short lines are staged this many bytes at a time.
constexpr int64_t kStagedBytes = 8 << 10;

// A use of indices for scan.h, which moves the words of one line after another.
template <typename Word, bool Scatter, typename Step, bool Fetch>
struct LineMover {
  char* dst;
  const char* src;
  Axis lines;
  Step dst_step, src_step;
  LineFetcher fetch;
  int64_t line;

  LineMover at_row(int64_t row) const {
    const int64_t ahead = row - line;
    return {
        dst + ahead * lines.dst, src + ahead * lines.src, lines, dst_step, src_step, fetch, row};
  }

  BATCHOPS_INLINE void start_row() const {
    if (Fetch) fetch(line, Scatter ? dst : src);
  }

  BATCHOPS_INLINE void next_row() { dst += lines.dst, src += lines.src, ++line; }

  BATCHOPS_INLINE void operator()(int64_t i, uint64_t index) const {
    WordCopy<Word>{}(dst + (Scatter ? index : i) * dst_step,
                     src + (Scatter ? i : index) * src_step);
  }

#if defined(__AVX2__)
  // A broadcast is only a load, and a blend runs on any port, so this beats both a store for each
  // word and the gather instruction.
  BATCHOPS_INLINE void operator()(int64_t i, const IndexBlock& indices) const
    requires(!Scatter && std::is_same_v<Step, Known<4>>)
  {
    const auto word = [&](int j) {
      __m128 lanes = _mm_set1_ps(load<float>(src + 4 * indices[j]));
      asm("" : "+x"(lanes));  // or the compiler inserts lanes, which takes the shuffle port
      return lanes;
    };
    const auto two = [&](int j) { return _mm_blend_ps(word(j), word(j + 1), 0b1010); };
    store(dst + 4 * i, _mm_blend_ps(two(0), two(2), 0b1100));
  }
#endif
};

#if defined(__AVX2__)
// Stands in for a set of seen.h. The vector units check each row while its words are moved.
struct SeenMasks {
  struct Marker : masks::RowChecker<1> {
    void operator()(uint64_t) const {}
    void next_row() const {}
  };

  static bool suits(int64_t n, int64_t count) { return count == n && n <= 64; }

  SeenMasks(int64_t n, int64_t, int64_t, int64_t most_rows) : n(n), most_rows(most_rows) {}
  int64_t rows() const { return most_rows; }
  Marker marker(int64_t) const { return {masks::RowChecker<1>(n)}; }

  int64_t n, most_rows;
};
#endif

template <typename Seen, typename Word, bool Scatter, typename Index>
void move_words(const WordLines& work, const IndexRows& perm) {
  const Axis lines = work.lines, entries = work.entries;
  constexpr auto kIndexed = Scatter ? &Axis::dst : &Axis::src;
  const LineFetcher fetch(work.n, perm.count, lines.*kIndexed, entries.*kIndexed);
  const bool may_share_rows = !Scatter || work.n * entries.dst >= kShortestSharedScatter;
  const auto scan = [&]<bool Fetch, typename Step>(Step dst_step, Step src_step) {
    const LineMover<Word, Scatter, Step, Fetch> mover{work.dst, work.src, lines,         dst_step,
                                                      src_step, fetch,    work.first_row};
    scan_rows<Seen, Index>(perm, work.first_row, lines.size, Known<1>{}, work.n, may_share_rows,
                           mover);
  };
  // Only the loops that are used are compiled. Short lines have ones with no fetching in them.
  constexpr Known<sizeof(Word)> kPacked;
  if constexpr (std::is_same_v<Seen, Unchecked>) {
    if (!entries.is_packed(kPacked))
      return scan.template operator()<true>(entries.dst, entries.src);
    if (fetch.is_idle()) return scan.template operator()<false>(kPacked, kPacked);
  }
  constexpr bool kMayBeLong = requires(Seen seen) { seen.add_all(seen); };
  scan.template operator()<kMayBeLong>(kPacked, kPacked);
}

// Null if the indices cannot be read where they lie.
template <typename Seen>
LineKernel scanning_kernel(const PermutePlan& plan, const IndexRows& perm, bool scatter) {
  LineKernel kernel = nullptr;
  visit_scanned_type(perm, plan.n, [&]<typename Index>(Index) {
    visit_word_type(plan.cell.piece_bytes, [&]<typename Word>(Word) {
      kernel = scatter ? move_words<Seen, Word, true, Index> : move_words<Seen, Word, false, Index>;
    });
  });
  return kernel;
}

// For packed lines. Null if a check on the way would be slower than one beforehand.
LineKernel checking_kernel(const PermutePlan& plan, const IndexRows& perm, bool scatter) {
#if defined(__AVX2__)
  if (SeenMasks::suits(plan.n, plan.k)) return scanning_kernel<SeenMasks>(plan, perm, scatter);
#endif
  if (plan.k == plan.n) {
    if (plan.n > kLongestFingerprintedMove) return nullptr;
    return scanning_kernel<SeenFingerprints<8>>(plan, perm, scatter);
  }
  const bool marks_hinder = scatter && plan.n * plan.cell.piece_bytes > kLongestMarkedScatter;
  if (!SeenFlags::suits(plan.n, plan.k, perm.rows) || marks_hinder) return nullptr;
  return scanning_kernel<SeenFlags>(plan, perm, scatter);
}

// Lines are first copied to scratch, a band at a time, if they are to be overwritten or if they
// interleave. Returns how many, or 0 if they cannot be.
int64_t staged_lines(const PermutePlan& plan, int64_t entries) {
  const Axis lines = plan.groups.innermost();
  const int64_t line_bytes = entries * plan.cell.piece_bytes;
  const int64_t side_by_side = plan.in_place ? 1 : ceil_div(4 * kCacheLineBytes, lines.src);
  const int64_t wanted = round_up(ceil_div(kStagedBytes, line_bytes), side_by_side);
  const int64_t count =
      std::min({wanted, kMostStagedBytes / line_bytes, ceil_div(lines.size, thread_count())});
  return count >= std::min<int64_t>(side_by_side, 4) ? count : 0;
}

void queue_staged(WriteQueue& writes, const PermutePlan& plan, const IndexRows& perm,
                  LineKernel kernel, int64_t entries, int64_t band) {
  const Axis lines = plan.groups.innermost(), steps = plan.entries.innermost();
  const int64_t word = plan.cell.piece_bytes, line_bytes = entries * word;
  const int64_t step = staged_line_step(line_bytes);
  const Split split(lines.size, ceil_div(8192, entries));
  const int64_t stage_bytes = split.scratch_step(band * step);
  writes.add(split.parts() * stage_bytes, [=](char* scratch) {
    split.run([&](int64_t part, int64_t begin, int64_t end) {
      char* const stage = scratch + part * stage_bytes;
      for (int64_t first = begin; first < end; first += band) {
        const int64_t count = std::min(band, end - first);
        copy_tile({stage,
                   plan.src + first * lines.src,
                   {count, step, lines.src},
                   {entries, word, steps.src},
                   plan.cell});
        kernel({plan.dst + first * lines.dst,
                stage,
                {count, lines.dst, step},
                {steps.size, steps.dst, word},
                plan.n,
                first},
               perm);
      }
    });
  });
}

}  // namespace

bool queue_own_rows(WriteQueue& writes, const PermutePlan& plan, const IndexRows& perm,
                    bool scatter, bool check) {
  const Axis lines = plan.groups.innermost(), entries = plan.entries.innermost();
  const int64_t word = plan.cell.piece_bytes;
  if (!plan.moves_single_words() || !perm.has_packed_rows() || plan.k < kShortestScannedRow ||
      plan.groups.depth() > 1 || (lines.size > 1 && lines.dst < entries.dst)) {
    return false;
  }
  const int64_t source_entries = scatter ? plan.k : plan.n;
  const bool interleaves =
      lines.src != 0 && lines.src < entries.src && 2 * plan.k >= source_entries;
  const int64_t band = plan.in_place || interleaves ? staged_lines(plan, source_entries) : 0;
  const bool is_packed = entries.dst == word && (entries.src == word || band > 0);

  const bool may_be_short = is_packed && word == 4 && !scatter && plan.k == plan.n;
  LineKernel kernel = may_be_short ? short_line_kernel(perm, plan.n, check) : nullptr;
  const bool needs_stage = interleaves || (plan.in_place && !kernel);
  if (!kernel && check && is_packed) kernel = checking_kernel(plan, perm, scatter);
  if (!kernel && !check) {
    const bool tiles_are_faster =
        !scatter && word != 4 && fits_registers(plan.n, entries, plan.cell);
    if (!tiles_are_faster) kernel = scanning_kernel<Unchecked>(plan, perm, scatter);
  }
  // In place, fewer lines than threads are better shared among them.
  if (!kernel || (plan.in_place && needs_stage && (band == 0 || lines.size < thread_count())))
    return false;
  if (needs_stage && band > 0) {
    queue_staged(writes, plan, perm, kernel, source_entries, band);
  } else {
    writes.add(0, [=](char*) { kernel({plan.dst, plan.src, lines, entries, plan.n, 0}, perm); });
  }
  return true;
}

}  // namespace batchops::cpu
