#include "cpu/permutations/across.h"

#include "cpu/permutations/cells.h"
#include "cpu/permutations/fetch.h"
#include "cpu/permutations/scan.h"
#include "cpu/permutations/schedule.h"

namespace batchops::cpu {
namespace {

constexpr int64_t kWordsPerThread = 8192;

// As many as stay in the first-level cache, with their copies and their indices.
constexpr int64_t kCachedWords = 4096;

// Fewer lines than this do not repay an inner loop of their own.
constexpr int64_t kNarrowestBand = 8;

// One loop, with its steps in bytes. The side that the indices address has none for the entries.
struct Loop {
  int64_t size, dst, src, index;
};

struct Place {
  char* dst;
  const char* src;
  const char* index;

  BATCHOPS_INLINE Place moved(const Loop& loop, int64_t count = 1) const {
    return {dst + count * loop.dst, src + count * loop.src, index + count * loop.index};
  }
};

// Three nested loops, in whichever order suits the layout.
struct Block {
  Place start;
  Loop outer, middle, inner;
  int64_t indexed_step;
};

template <typename Word, typename Index, bool Scatter, bool Packed>
void move_block(const Block& block, const uint64_t n) {
  const Loop outer = block.outer, middle = block.middle;
  Loop inner = block.inner;
  if (Packed) inner.dst = inner.src = sizeof(Word);
  const int64_t indexed_step = block.indexed_step;
  // The hardware does not fetch ahead for short stretches of indices that lie far apart.
  const int64_t stretch = inner.size * inner.index;
  const bool fetches = stretch <= 4 * kCacheLineBytes && 2 * stretch < middle.index;
  for (int64_t i = 0; i < outer.size; ++i) {
    Place first = block.start.moved(outer, i);
    for (int64_t j = middle.size; j > 0; --j, first = first.moved(middle)) {
      if (fetches) fetch_range(first.moved(middle, 8).index, stretch + kCacheLineBytes - 1);
      Place at = first;
#pragma GCC unroll 4
      for (int64_t left = inner.size; left > 0; --left, at = at.moved(inner)) {
        const uint64_t entry = load<Index>(at.index);
        if (entry >= n) [[unlikely]]
          return;
        WordCopy<Word>{}(at.dst + (Scatter ? entry * indexed_step : 0),
                         at.src + (Scatter ? 0 : entry * indexed_step));
      }
    }
  }
}

// For any inner loop, and for one that is packed on both sides.
using BlockMovers = std::array<void (*)(const Block&, uint64_t), 2>;

// Empty if the indices cannot be read where they lie.
std::optional<BlockMovers> choose_movers(const PermutePlan& plan, const IndexRows& perm,
                                         bool scatter) {
  std::optional<BlockMovers> movers;
  visit_scanned_type(perm, plan.n, [&]<typename Index>(Index) {
    visit_word_type(plan.cell.piece_bytes, [&]<typename Word>(Word) {
      const auto both = []<bool Scatter>() -> BlockMovers {
        return {move_block<Word, Index, Scatter, false>, move_block<Word, Index, Scatter, true>};
      };
      movers = scatter ? both.template operator()<true>() : both.template operator()<false>();
    });
  });
  return movers;
}

// A band of short lines is as wide as stays in the first-level cache. One of long lines is as
// narrow as uses whole cache lines of whatever interleaves.
int64_t band_width(const PermutePlan& plan, const IndexRows& perm) {
  const Axis lines = plan.groups.innermost();
  const int64_t per_cache_line = std::min<int64_t>(kCacheLineBytes / plan.cell.piece_bytes, 32);
  const int64_t least = lines.dst >= plan.entries.innermost().dst ? 8
                        : perm.interleaves() ? 128
                                             : std::max<int64_t>(per_cache_line, 16);
  return std::min(std::clamp<int64_t>(kCachedWords / plan.n, least, 1024), lines.size);
}

class BandByBand {
 public:
  BandByBand(const PermutePlan& plan, const IndexRows& perm, bool scatter, BlockMovers movers)
      : plan_(plan),
        perm_(perm),
        scatter_(scatter),
        movers_(movers),
        width_(band_width(plan, perm)) {
    const Axis lines = plan.groups.innermost(), entries = plan.entries.innermost();
    const int64_t word = plan.cell.piece_bytes, threads = thread_count();
    const int64_t groups = plan.groups.size(), repeats = plan.repeats.size();

    // Entries that lie a multiple of 1 KB apart crowd into a few sets of the cache.
    const bool is_crowded = !scatter && entries.src % 1024 == 0 && plan.n > 32;
    const int64_t staged_width = std::min(width_, kMostStagedBytes / (plan.n * word));
    if ((plan.in_place || is_crowded) && lines.src == word &&
        staged_width >= std::min<int64_t>(width_, 8)) {
      width_ = staged_width;
      stage_bytes_ = plan.n * width_ * word;
    }

    // Threads must not write to the same cache lines, so with few lines they split something else.
    const bool has_few_lines =
        groups == lines.size && groups * lines.dst < 4 * kCacheLineBytes * threads;
    if (groups >= 16 * threads && !has_few_lines) {
      shared_ = Shared::kLines;
    } else if (repeats >= 2 * threads || stage_bytes_ > 0 || scatter) {
      shared_ = Shared::kRepeats;
    }
    const int64_t count = shared_ == Shared::kLines     ? groups
                          : shared_ == Shared::kRepeats ? repeats
                                                        : plan.k;
    split_ = Split(count, ceil_div(kWordsPerThread * count, groups * repeats * plan.k));
    stage_bytes_ = split_.scratch_step(stage_bytes_);
  }

  bool is_staged() const { return stage_bytes_ > 0; }
  int64_t scratch_bytes() const { return split_.parts() * stage_bytes_; }

  void operator()(char* scratch) const {
    split_.run([&](int64_t part, int64_t begin, int64_t end) {
      const auto share = [&](Shared what, int64_t all) {
        return shared_ == what ? Range{begin, end} : Range{0, all};
      };
      move(share(Shared::kLines, plan_.groups.size()),
           share(Shared::kRepeats, plan_.repeats.size()), share(Shared::kEntries, plan_.k),
           scratch + part * stage_bytes_);
    });
  }

 private:
  enum class Shared { kLines, kRepeats, kEntries };
  struct Range {
    int64_t begin, end;
  };

  void move(Range groups, Range repeats, Range entries, char* stage) const {
    const Axis steps = plan_.entries.innermost();
    const Loop along{entries.end - entries.begin, scatter_ ? 0 : steps.dst,
                     scatter_ ? steps.src : 0, perm_.step};
    const auto move_runs = [&](Offsets at, const char* index, Loop runs, Loop lines) {
      const Place start = Place{plan_.dst + at.dst, plan_.src + at.src, index};
      const int64_t runs_at_once = std::max<int64_t>(kCachedWords / (lines.size * plan_.n), 1);
      for (int64_t run = 0; run < runs.size; run += runs_at_once) {
        for (int64_t line = 0; line < lines.size; line += width_) {
          for (int64_t repeat = repeats.begin; repeat < repeats.end; ++repeat) {
            const Offsets copy = plan_.repeats.offsets(repeat);
            const Place place =
                start.moved(runs, run).moved(lines, line).moved({1, copy.dst, copy.src, 0});
            move_band(place.moved(along, entries.begin), first_of(runs, run, runs_at_once),
                      first_of(lines, line, width_), along, stage);
          }
        }
      }
    };
    const auto move_block = [&](int64_t done, Offsets at, Axis runs, Axis lines) {
      const int64_t first = groups.begin + done;
      // If one step leads from each row of indices to the next, runs of lines can go together.
      if (perm_.starts.depth() <= 1 && !is_staged()) {
        const int64_t step = perm_.starts.innermost().src;
        return move_runs(at, perm_.data + first * step,
                         {runs.size, runs.dst, runs.src, lines.size * step},
                         {lines.size, lines.dst, lines.src, step});
      }
      for (int64_t run = 0; run < runs.size; ++run) {
        const auto move_rows = [&](int64_t line, Offsets row, Axis rows) {
          move_runs({at.dst + run * runs.dst + line * lines.dst,
                     at.src + run * runs.src + line * lines.src},
                    perm_.data + row.src, {1, 0, 0, 0},
                    {rows.size, lines.dst, lines.src, rows.src});
        };
        perm_.starts.for_each_run(first + run * lines.size, lines.size, move_rows);
      }
    };
    plan_.groups.for_each_block(groups.begin, groups.end - groups.begin, move_block);
  }

  // At most `count` turns of the loop, of those that are left after `done`.
  static Loop first_of(Loop loop, int64_t done, int64_t count) {
    loop.size = std::min(count, loop.size - done);
    return loop;
  }

  void move_band(Place start, Loop runs, Loop lines, Loop along, char* stage) const {
    const int64_t word = plan_.cell.piece_bytes;
    int64_t indexed_step = scatter_ ? plan_.entries.innermost().dst : plan_.entries.innermost().src;
    if (is_staged()) {
      const int64_t bytes = lines.size * word, step = plan_.entries.innermost().src;
      visit_piece_copy({bytes, {1, 0, 0}}, [&](auto copy) {
        for (int64_t i = 0; i < plan_.n; ++i) copy(stage + i * bytes, start.src + i * step);
      });
      start.src = stage;
      (scatter_ ? along.src : indexed_step) = bytes;
    }
    const auto run = [&](Place from, Loop outer, Loop middle, Loop inner) {
      movers_[inner.dst == word && inner.src == word]({from, outer, middle, inner, indexed_step},
                                                      plan_.n);
    };
    if (lines.size >= kNarrowestBand) return run(start, runs, along, lines);
    if (along.size < std::min(runs.size, kNarrowestBand)) return run(start, lines, along, runs);
    // A stretch of entries at a time, so that what the lines share is still in the cache.
    for (int64_t done = 0; done < along.size; done += 256)
      run(start.moved(along, done), runs, lines, first_of(along, done, 256));
  }

  PermutePlan plan_;
  IndexRows perm_;
  bool scatter_;
  BlockMovers movers_;
  int64_t width_, stage_bytes_ = 0;
  Shared shared_ = Shared::kEntries;
  Split split_{0, 1};
};

bool suits(const PermutePlan& plan, const IndexRows& perm) {
  const Axis lines = plan.groups.innermost(), entries = plan.entries.innermost();
  if (!plan.cell.is_word() || plan.entries.depth() > 1 || lines.size == 1) return false;
  const bool has_one_line_a_row = plan.repeats.size() == 1;
  if (lines.dst < entries.dst)
    return has_one_line_a_row || lines.dst < plan.repeats.innermost().dst;
  // Registers serve short packed lines better, if there are any that do.
  const bool is_short = plan.k < kShortestScannedRow && !entries.is_packed(plan.cell.piece_bytes);
  return has_one_line_a_row && (perm.interleaves() || is_short);
}

}  // namespace

bool queue_across_lines(WriteQueue& writes, const PermutePlan& plan, const IndexRows& perm,
                        bool scatter) {
  const auto movers = suits(plan, perm) ? choose_movers(plan, perm, scatter) : std::nullopt;
  if (!movers) return false;
  BandByBand bands(plan, perm, scatter, *movers);
  if (plan.in_place && !bands.is_staged()) return false;
  const int64_t bytes = bands.scratch_bytes();
  writes.add(bytes, std::move(bands));
  return true;
}

}  // namespace batchops::cpu
