// Shares a permutation among the threads, and feeds the tile loops with drawn or stored indices.
#include <functional>
#include <numeric>

#include "cpu/permutations/cycles.h"
#include "cpu/permutations/kernels.h"
#include "cpu/permutations/lines.h"
#include "cpu/permutations/stored.h"

namespace batchops::cpu {
namespace {

// Work is counted in cells, with a long cell as one for each this many bytes.
constexpr int64_t kBytesPerWork = 32;
constexpr int64_t kWorkPerThread = 4096;

// Short lines are staged several at a time, up to these many bytes.
constexpr int64_t kStagedBytes = 16 << 10;
constexpr int64_t kStagedInterleavedBytes = 512 << 10;

// Cycles beat staging once cells are a few cache lines long and a line outgrows the cache.
constexpr int64_t kShortestCycledCell = 256;
constexpr int64_t kLongestCycledSlice = 64 << 10;
constexpr int64_t kShortestCycledLine = 32 << 10;

template <typename Index>
class Permuter {
 public:
  using Fill = std::function<void(RowSlice, Index*)>;

  Permuter(const PermutePlan& plan, Fill fill, bool scatter)
      : plan_(plan),
        fill_(std::move(fill)),
        scatter_(scatter),
        line_count_(plan.groups.size() * plan.repeats.size()),
        line_bytes_(plan.n * plan.cell.bytes()),
        cell_work_(ceil_div(plan.cell.bytes(), kBytesPerWork)),
        line_work_(plan.k * cell_work_ + 4),
        interleaved_(plan.repeats.size() == 1 && plan.groups.size() > 1 &&
                     plan.groups.innermost().src != 0 &&
                     plan.groups.innermost().src < plan.entries.innermost().src),
        // Staging also brings together the cells of lines that interleave in memory.
        staged_(plan.in_place || (interleaved_ && !scatter && plan.k == plan.n)),
        direct_(plan.entries, plan.cell),
        into_stage_(staged_ ? direct_.with_packed(&Axis::dst) : direct_),
        out_of_stage_(staged_ ? direct_.with_packed(&Axis::src) : direct_) {}

  void run() const {
    const int64_t threads = thread_count();
    if (plan_.in_place && plan_.cell.pieces.size == 1 && plan_.entries.is_evenly_spaced(&Axis::dst) &&
        plan_.cell.bytes() >= kShortestCycledCell && line_bytes_ >= kShortestCycledLine) {
      return run_by_cycles(threads);
    }
    // With few lines the threads share each one, and so share one line of scratch.
    if (line_count_ < 4 * threads && line_work_ >= 2 * kWorkPerThread) {
      return run_line_by_line(0, line_count_, ceil_div(kWorkPerThread, cell_work_));
    }
    // A long row of indices is kept only if it is reused, and small beside the data it moves.
    const bool keep_indices =
        plan_.k <= (interleaved_ ? 8 : 1) * kIndicesPerTile ||
        (plan_.repeats.size() > 1 &&
         plan_.repeats.size() * plan_.cell.bytes() >= 2 * threads * int64_t{sizeof(Index)});
    if (!keep_indices) {
      return parallel_for(line_count_, 1, [&](int64_t begin, int64_t end) {
        run_line_by_line(begin, end, /*grain=*/plan_.n);
      });
    }
    const int64_t groups = plan_.groups.size(), repeats = plan_.repeats.size();
    if (groups >= std::min(8 * threads, repeats)) {
      parallel_for(groups, ceil_div(kWorkPerThread, line_work_ * repeats),
                   [&](int64_t begin, int64_t end) { run_in_tiles(begin, end, 0, repeats); });
    } else {
      parallel_for(repeats, ceil_div(kWorkPerThread, line_work_ * groups),
                   [&](int64_t begin, int64_t end) { run_in_tiles(0, groups, begin, end); });
    }
  }

 private:
  Lines lines_at(Offsets group, Offsets repeat, Axis axis = {1, 0, 0}) const {
    return {plan_.dst + group.dst + repeat.dst, plan_.src + group.src + repeat.src, axis};
  }

  Lines line_number(int64_t line) const {
    const int64_t repeats = plan_.repeats.size();
    return lines_at(plan_.groups.offsets(line / repeats), plan_.repeats.offsets(line % repeats));
  }

  // Whole rows of indices for a tile of groups, applied to many lines at a time.
  void run_in_tiles(int64_t group_begin, int64_t group_end, int64_t repeat_begin,
                    int64_t repeat_end) const {
    const int64_t k = plan_.k, repeats = repeat_end - repeat_begin;
    // An odd number of cache lines apart, so that interleaved lines use different cache sets.
    const int64_t pitch = interleaved_ && line_bytes_ >= 512
                              ? round_up(line_bytes_, kCacheLineBytes) | kCacheLineBytes
                              : line_bytes_;
    int64_t staged_lines = std::max<int64_t>(kStagedBytes / pitch, 1);
    int64_t tile_groups = rows_per_tile(k);
    if (interleaved_) {
      const int64_t sharing = kCacheLineBytes / plan_.groups.innermost().src;
      staged_lines = std::max(staged_lines, std::min(sharing, kStagedInterleavedBytes / pitch));
      tile_groups = std::max(tile_groups, std::min<int64_t>(staged_lines, 16));
    }
    tile_groups = std::min(tile_groups, group_end - group_begin);
    staged_lines = std::min(staged_lines, std::max(tile_groups, repeats));
    const Scratch<Index> indices(tile_groups * k + kIndexSlack);
    const Scratch<char> stage(staged_ ? staged_lines * pitch : 0);

    const auto move = [&](Lines lines, const Index* rows, int64_t row_step) {
      if (!staged_) return direct_.permute<Index>(lines, 0, k, {rows, row_step, plan_.n}, scatter_);
      for (int64_t done = 0; done < lines.axis.size; done += staged_lines) {
        const Axis axis = lines.axis;
        const int64_t count = std::min(staged_lines, axis.size - done);
        into_stage_.copy({stage.data(), lines.src + done * axis.src, {count, pitch, axis.src}}, 0, k);
        out_of_stage_.permute<Index>({lines.dst + done * axis.dst, stage.data(), {count, axis.dst, pitch}},
                              0, k, {rows + done * row_step, row_step, plan_.n}, scatter_);
      }
    };

    for (int64_t group = group_begin; group < group_end; group += tile_groups) {
      const int64_t count = std::min(tile_groups, group_end - group);
      fill_({group, count, 0, k}, indices.data());
      plan_.groups.for_each_run(group, count, [&](int64_t done, Offsets start, Axis run) {
        const Index* rows = indices.data() + done * k;
        // The lines of a tile run along whichever of the two is longer.
        if (run.size > repeats) {
          for (int64_t repeat = repeat_begin; repeat < repeat_end; ++repeat) {
            move(lines_at(start, plan_.repeats.offsets(repeat), run), rows, k);
          }
          return;
        }
        for (int64_t i = 0; i < run.size; ++i) {
          const Offsets at{start.dst + i * run.dst, start.src + i * run.src};
          plan_.repeats.for_each_run(repeat_begin, repeats, [&](int64_t, Offsets repeat, Axis axis) {
            move(lines_at(at, repeat, axis), rows + i * k, 0);
          });
        }
      });
    }
  }

  // One line at a time, with indices made a tile at a time, and `grain` entries or more a thread.
  void run_line_by_line(int64_t begin, int64_t end, int64_t grain) const {
    const Scratch<char> stage(plan_.in_place ? line_bytes_ : 0);
    const LineLayout& layout = plan_.in_place ? out_of_stage_ : direct_;
    for (int64_t line = begin; line < end; ++line) {
      Lines lines = line_number(line);
      if (plan_.in_place) {
        parallel_for(plan_.n, grain, [&](int64_t first, int64_t last) {
          into_stage_.copy({stage.data(), lines.src}, first, last - first);
        });
        lines.src = stage.data();
      }
      parallel_for(plan_.k, grain, [&](int64_t first, int64_t last) {
        Index indices[kIndicesPerTile + kIndexSlack];
        for (; first < last; first += kIndicesPerTile) {
          const int64_t count = std::min(kIndicesPerTile, last - first);
          fill_({line / plan_.repeats.size(), 1, first, count}, indices);
          layout.permute<Index>(lines, first, count, {indices, 0, plan_.n}, scatter_);
        }
      });
    }
  }

  // Threads take different lines, or different slices of every cell of a line.
  void run_by_cycles(int64_t threads) const {
    const int64_t n = plan_.n, bytes = plan_.cell.bytes();
    const int64_t for_balance = threads / std::gcd(threads, line_count_);
    const int64_t slices = round_up(ceil_div(bytes, kLongestCycledSlice),
                                    std::min(for_balance, bytes / (kShortestCycledCell / 2)));
    const auto slice_start = [&](int64_t slice) {
      return slice == slices ? bytes : bytes / kCacheLineBytes * slice / slices * kCacheLineBytes;
    };
    const int64_t grain = ceil_div(kWorkPerThread * slices, line_work_);
    parallel_for(line_count_ * slices, grain, [&](int64_t begin, int64_t end) {
      const Scratch<Index> order(n + kIndexSlack), stored(scatter_ ? n + kIndexSlack : 0);
      const Scratch<char> spare(bytes / slices + 2 * kCacheLineBytes);
      for (int64_t task = begin; task < end; ++task) {
        const int64_t line = task / slices, slice = task % slices;
        fill_({line / plan_.repeats.size(), 1, 0, n}, (scatter_ ? stored : order).data());
        if (scatter_) {
          std::fill_n(order.data(), n, 0);  // unchecked indices may leave gaps
          for (int64_t i = 0; i < n; ++i) order[stored[i]] = i;
        }
        follow_cycles(line_number(line).dst + slice_start(slice), plan_.entries.innermost().dst,
                      slice_start(slice + 1) - slice_start(slice), order.data(), n, spare.data());
      }
    });
  }

  const PermutePlan& plan_;
  const Fill fill_;
  const bool scatter_;
  const int64_t line_count_, line_bytes_, cell_work_, line_work_;
  const bool interleaved_, staged_;
  const LineLayout direct_, into_stage_, out_of_stage_;
};

template <typename Fill>
void run(const PermutePlan& plan, const Fill& fill, bool scatter) {
  if (plan.is_empty) return;
  plan.n <= kLongestNarrowRow ? Permuter<uint32_t>(plan, fill, scatter).run()
                              : Permuter<uint64_t>(plan, fill, scatter).run();
}

}  // namespace

void zero(char* data, int64_t bytes) {
  parallel_for(bytes, kWorkPerThread * kBytesPerWork,
               [&](int64_t begin, int64_t end) { std::memset(data + begin, 0, end - begin); });
}

void shuffle(const PermutePlan& plan, const Stream& stream) {
  run(plan, [&](RowSlice slice, auto* out) { draw_rows(stream, plan.n, slice, out); }, false);
}

void permute(const PermutePlan& plan, const IndexRows& perm, bool inverse) {
  run(plan, [&](RowSlice slice, auto* out) { read_rows(perm, slice, plan.n - 1, out); }, inverse);
}

}  // namespace batchops::cpu
