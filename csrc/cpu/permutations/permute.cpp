// Shares a permutation among the threads, and feeds the tile loops with drawn or stored indices.
#include <functional>

#include "cpu/permutations/cycles.h"
#include "cpu/permutations/kernels.h"
#include "cpu/permutations/lines.h"
#include "cpu/permutations/own_rows.h"
#include "cpu/permutations/schedule.h"
#include "cpu/permutations/stored.h"

namespace batchops::cpu {
namespace {

template <typename Index>
void invert_row(const Index* row, int64_t n, Index* inverse) {
  std::fill_n(inverse, n, 0);  // unchecked indices may leave gaps
  for (int64_t i = 0; i < n; ++i) inverse[row[i]] = i;
}

template <typename Index>
class Permuter {
 public:
  using Fill = std::function<void(RowSlice, Index*)>;

  Permuter(const PermutePlan& plan, Fill fill, bool scatter)
      : plan_(plan),
        fill_(std::move(fill)),
        scatter_(scatter),
        schedule_(choose_schedule(plan, scatter, thread_count())),
        stage_(schedule_.stage),
        direct_(plan.entries, {plan.cell.piece_bytes, plan.cell.pieces, schedule_.bypass_cache}),
        staging_(direct_.with_packed(&Axis::dst, stage_.entry_step)),
        permuting_(stage_.lines ? direct_.with_packed(&Axis::src, stage_.entry_step) : direct_) {}

  void run() const {
    const int64_t groups = plan_.groups.size(), repeats = plan_.repeats.size();
    switch (schedule_.method) {
      case Method::kCycles:
        return parallel_for(groups * repeats * schedule_.cell_slices, 1,
                            [&](int64_t begin, int64_t end) { run_cycles(begin, end); });
      case Method::kSharedLines:
        return run_line_by_line(0, groups * repeats, schedule_.entry_grain);
      case Method::kLongLines:
        return parallel_for(groups * repeats, 1, [&](int64_t begin, int64_t end) {
          run_line_by_line(begin, end, /*grain=*/plan_.n);
        });
      case Method::kTiles:
        if (schedule_.split_by_group) {
          return parallel_for(
              groups, ceil_div(schedule_.line_grain, repeats),
              [&](int64_t begin, int64_t end) { run_tiles(begin, end, 0, repeats); });
        }
        return parallel_for(repeats, ceil_div(schedule_.line_grain, groups),
                            [&](int64_t begin, int64_t end) { run_tiles(0, groups, begin, end); });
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

  void permute_lines(Lines lines, TileIndices<Index> indices, char* stage) const {
    if (!stage) return permuting_.permute(lines, 0, plan_.k, indices, scatter_);
    const Axis axis = lines.axis;
    for (int64_t done = 0; done < axis.size; done += stage_.lines) {
      const int64_t count = std::min(stage_.lines, axis.size - done);
      staging_.copy({stage, lines.src + done * axis.src, {count, stage_.line_step, axis.src}}, 0,
                    plan_.n);
      permuting_.permute({lines.dst + done * axis.dst, stage, {count, axis.dst, stage_.line_step}},
                         0, plan_.k, indices, scatter_);
      indices.data += count * indices.line_step;
    }
  }

  void run_tiles(int64_t group_begin, int64_t group_end, int64_t repeat_begin,
                 int64_t repeat_end) const {
    const int64_t n = plan_.n, k = plan_.k;
    const int64_t tile_groups = std::min(schedule_.tile_groups, group_end - group_begin);
    const Scratch<Index> indices(tile_groups * k + kIndexSlack);
    const Scratch<char> stage(stage_.bytes);
    for (int64_t group = group_begin; group < group_end; group += tile_groups) {
      const int64_t count = std::min(tile_groups, group_end - group);
      fill_({group, count, 0, k}, indices.data());
      plan_.groups.for_each_run(group, count, [&](int64_t done, Offsets start, Axis run) {
        const Index* rows = indices.data() + done * k;
        if (schedule_.tiles_cross_groups) {
          for (int64_t repeat = repeat_begin; repeat < repeat_end; ++repeat) {
            permute_lines(lines_at(start, plan_.repeats.offsets(repeat), run), {rows, k, n},
                          stage.data());
          }
          return;
        }
        for (int64_t first = repeat_begin; first < repeat_end; first += schedule_.tile_repeats) {
          const int64_t repeats = std::min(schedule_.tile_repeats, repeat_end - first);
          for (int64_t i = 0; i < run.size; ++i) {
            const Offsets at{start.dst + i * run.dst, start.src + i * run.src};
            plan_.repeats.for_each_run(first, repeats, [&](int64_t, Offsets repeat, Axis axis) {
              permute_lines(lines_at(at, repeat, axis), {rows + i * k, 0, n}, stage.data());
            });
          }
        }
      });
    }
  }

  // A thread takes `grain` entries of a line or more.
  void run_line_by_line(int64_t begin, int64_t end, int64_t grain) const {
    const Scratch<char> stage(stage_.bytes);
    for (int64_t line = begin; line < end; ++line) {
      Lines lines = line_number(line);
      if (stage.data()) {
        parallel_for(plan_.n, grain, [&](int64_t first, int64_t last) {
          staging_.copy({stage.data(), lines.src}, first, last - first);
        });
        lines.src = stage.data();
      }
      parallel_for(plan_.k, grain, [&](int64_t first, int64_t last) {
        Index indices[kIndicesPerTile + kIndexSlack];
        for (; first < last; first += kIndicesPerTile) {
          const int64_t count = std::min(kIndicesPerTile, last - first);
          fill_({line / plan_.repeats.size(), 1, first, count}, indices);
          permuting_.permute<Index>(lines, first, count, {indices, 0, plan_.n}, scatter_);
        }
      });
    }
  }

  // A task is one slice of every cell of one line.
  void run_cycles(int64_t begin, int64_t end) const {
    const int64_t n = plan_.n, bytes = plan_.cell.bytes(), slices = schedule_.cell_slices;
    const auto slice_start = [&](int64_t slice) {
      return slice == slices ? bytes : bytes / kCacheLineBytes * slice / slices * kCacheLineBytes;
    };
    const Scratch<Index> order(n + kIndexSlack), stored(scatter_ ? n + kIndexSlack : 0);
    const Scratch<char> spare(bytes / slices + 2 * kCacheLineBytes);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t line = task / slices, slice = task % slices;
      fill_({line / plan_.repeats.size(), 1, 0, n}, (scatter_ ? stored : order).data());
      if (scatter_) invert_row(stored.data(), n, order.data());
      follow_cycles(line_number(line).dst + slice_start(slice), plan_.entries.innermost().dst,
                    slice_start(slice + 1) - slice_start(slice), order.data(), n, spare.data());
    }
  }

  const PermutePlan& plan_;
  const Fill fill_;
  const bool scatter_;
  const Schedule schedule_;
  const Stage stage_;
  const LineLayout direct_, staging_, permuting_;
};

// The part of `plan` that is `count` bands of its innermost repeats, each moved as one cell.
PermutePlan in_bands(PermutePlan plan, int64_t first, int64_t count, int64_t band) {
  const Axis columns = plan.repeats.take_innermost();
  plan.dst += first * columns.dst;
  plan.src += first * columns.src;
  plan.repeats.append({count, band * columns.dst, band * columns.src});
  plan.cell.pieces = {band, columns.dst, columns.src};
  return plan;
}

template <typename Fill>
void run(const PermutePlan& plan, const Fill& fill, bool scatter) {
  if (plan.is_empty) return;
  const auto run_part = [&](const PermutePlan& part) {
    part.n <= kLongestNarrowRow ? Permuter<uint32_t>(part, fill, scatter).run()
                                : Permuter<uint64_t>(part, fill, scatter).run();
  };
  const int64_t band = scatter ? 0 : columns_per_band(plan);
  if (band == 0) return run_part(plan);
  const int64_t columns = plan.repeats.innermost().size, rest = columns % band;
  run_part(in_bands(plan, 0, columns / band, band));
  if (rest > 0) run_part(in_bands(plan, columns - rest, 1, rest));
}

void gather_by_inverse(const PermutePlan& plan, const IndexRows& perm) {
  const int64_t n = plan.n;
  const Scratch<uint32_t> stored(n), inverse(n);
  read_rows(perm, {0, 1, 0, n}, n - 1, stored.data());
  invert_row(stored.data(), n, inverse.data());
  run(
      plan,
      [&](RowSlice slice, auto* out) { std::copy_n(&inverse[slice.first], slice.count, out); },
      false);
}

}  // namespace

void shuffle(const PermutePlan& plan, const Stream& stream) {
  run(plan, [&](RowSlice slice, auto* out) { draw_rows(stream, plan.n, slice, out); }, false);
}

void permute(const PermutePlan& plan, const IndexRows& perm, bool inverse, bool check) {
  if (permute_by_own_rows(plan, perm, inverse, check)) return;
  if (check) check_permutations(perm, plan.n);
  if (inverse && suits_inverting(plan)) return gather_by_inverse(plan, perm);
  run(plan, [&](RowSlice slice, auto* out) { read_rows(perm, slice, plan.n - 1, out); }, inverse);
}

}  // namespace batchops::cpu
