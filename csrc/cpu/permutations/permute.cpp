// Shares a permutation among the threads, and feeds the tile loops with drawn or stored indices.
#include <functional>

#include "cpu/permutations/across.h"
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
        permuting_(stage_.lines ? direct_.with_packed(&Axis::src, stage_.entry_step) : direct_),
        split_(choose_split()),
        index_bytes_(round_up(indices_held() * sizeof(Index), kCacheLineBytes)),
        part_bytes_(split_.scratch_step(index_bytes_ + data_bytes_held())) {}

  int64_t scratch_bytes() const { return split_.parts() * part_bytes_; }

  void operator()(char* scratch) const {
    const int64_t groups = plan_.groups.size(), repeats = plan_.repeats.size();
    split_.run([&](int64_t part, int64_t begin, int64_t end) {
      char* const own = scratch + part * part_bytes_;
      const Buffers buffers{reinterpret_cast<Index*>(own),
                            data_bytes_held() > 0 ? own + index_bytes_ : nullptr};
      switch (schedule_.method) {
        case Method::kCycles:
          return run_cycles(begin, end, buffers);
        case Method::kSharedLines:
          return run_line_by_line(begin, end, schedule_.entry_grain, buffers.data);
        case Method::kLongLines:
          return run_line_by_line(begin, end, /*grain=*/plan_.n, buffers.data);
        case Method::kTiles:
          return schedule_.split_by_group ? run_tiles(begin, end, 0, repeats, buffers)
                                          : run_tiles(0, groups, begin, end, buffers);
      }
    });
  }

 private:
  // One thread's scratch.
  struct Buffers {
    Index* indices;
    char* data;  // the stage, or the spare cell of a cycle; null if there is none
  };

  Split choose_split() const {
    const int64_t groups = plan_.groups.size(), repeats = plan_.repeats.size();
    const int64_t lines = groups * repeats;
    if (schedule_.method == Method::kCycles) return {lines * schedule_.cell_slices, 1};
    if (schedule_.method == Method::kSharedLines) return {lines, lines};
    if (schedule_.method == Method::kLongLines) return {lines, 1};
    return schedule_.split_by_group ? Split(groups, ceil_div(schedule_.line_grain, repeats))
                                    : Split(repeats, ceil_div(schedule_.line_grain, groups));
  }

  int64_t indices_held() const {
    if (schedule_.method == Method::kCycles) return (1 + scatter_) * (plan_.n + kIndexSlack);
    if (schedule_.method != Method::kTiles) return 0;
    const int64_t groups = schedule_.split_by_group ? split_.longest() : plan_.groups.size();
    return std::min(schedule_.tile_groups, groups) * plan_.k + kIndexSlack;
  }

  int64_t data_bytes_held() const {
    if (schedule_.method != Method::kCycles) return stage_.bytes;
    return plan_.cell.bytes() / schedule_.cell_slices + 2 * kCacheLineBytes;
  }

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

  void run_tiles(int64_t group_begin, int64_t group_end, int64_t repeat_begin, int64_t repeat_end,
                 Buffers buffers) const {
    const int64_t n = plan_.n, k = plan_.k;
    const int64_t tile_groups = std::min(schedule_.tile_groups, group_end - group_begin);
    for (int64_t group = group_begin; group < group_end; group += tile_groups) {
      const int64_t count = std::min(tile_groups, group_end - group);
      fill_({group, count, 0, k}, buffers.indices);
      plan_.groups.for_each_run(group, count, [&](int64_t done, Offsets start, Axis run) {
        const Index* rows = buffers.indices + done * k;
        if (schedule_.tiles_cross_groups) {
          for (int64_t repeat = repeat_begin; repeat < repeat_end; ++repeat) {
            permute_lines(lines_at(start, plan_.repeats.offsets(repeat), run), {rows, k, n},
                          buffers.data);
          }
          return;
        }
        for (int64_t first = repeat_begin; first < repeat_end; first += schedule_.tile_repeats) {
          const int64_t repeats = std::min(schedule_.tile_repeats, repeat_end - first);
          for (int64_t i = 0; i < run.size; ++i) {
            const Offsets at{start.dst + i * run.dst, start.src + i * run.src};
            plan_.repeats.for_each_run(first, repeats, [&](int64_t, Offsets repeat, Axis axis) {
              permute_lines(lines_at(at, repeat, axis), {rows + i * k, 0, n}, buffers.data);
            });
          }
        }
      });
    }
  }

  // A thread takes `grain` entries of a line or more.
  void run_line_by_line(int64_t begin, int64_t end, int64_t grain, char* stage) const {
    for (int64_t line = begin; line < end; ++line) {
      Lines lines = line_number(line);
      if (stage) {
        parallel_for(plan_.n, grain, [&](int64_t first, int64_t last) {
          staging_.copy({stage, lines.src}, first, last - first);
        });
        lines.src = stage;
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
  void run_cycles(int64_t begin, int64_t end, Buffers buffers) const {
    const int64_t n = plan_.n, bytes = plan_.cell.bytes(), slices = schedule_.cell_slices;
    const auto slice_start = [&](int64_t slice) {
      return slice == slices ? bytes : bytes / kCacheLineBytes * slice / slices * kCacheLineBytes;
    };
    Index *const order = buffers.indices, *const stored = order + scatter_ * (n + kIndexSlack);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t line = task / slices, slice = task % slices;
      fill_({line / plan_.repeats.size(), 1, 0, n}, stored);
      if (scatter_) invert_row(stored, n, order);
      follow_cycles(line_number(line).dst + slice_start(slice), plan_.entries.innermost().dst,
                    slice_start(slice + 1) - slice_start(slice), order, n, buffers.data);
    }
  }

  PermutePlan plan_;
  Fill fill_;
  bool scatter_;
  Schedule schedule_;
  Stage stage_;
  LineLayout direct_, staging_, permuting_;
  Split split_;
  int64_t index_bytes_, part_bytes_;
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
void queue(WriteQueue& writes, const PermutePlan& plan, const Fill& fill, bool scatter) {
  const auto add = [&](auto permuter) {
    const int64_t bytes = permuter.scratch_bytes();
    writes.add(bytes, std::move(permuter));
  };
  const auto add_part = [&](const PermutePlan& part) {
    part.n <= kLongestNarrowRow ? add(Permuter<uint32_t>(part, fill, scatter))
                                : add(Permuter<uint64_t>(part, fill, scatter));
  };
  const int64_t band = scatter ? 0 : columns_per_band(plan);
  if (band == 0) return add_part(plan);
  const int64_t columns = plan.repeats.innermost().size, rest = columns % band;
  add_part(in_bands(plan, 0, columns / band, band));
  if (rest > 0) add_part(in_bands(plan, columns - rest, 1, rest));
}

void queue_gather_by_inverse(WriteQueue& writes, const PermutePlan& plan, const IndexRows& perm) {
  const int64_t n = plan.n;
  const Scratch<uint32_t> stored(n);
  const auto inverse = std::make_shared<Scratch<uint32_t>>(n);
  read_rows(perm, {0, 1, 0, n}, n - 1, stored.data());
  invert_row(stored.data(), n, inverse->data());
  const auto fill = [inverse](RowSlice slice, auto* out) {
    std::copy_n(inverse->data() + slice.first, slice.count, out);
  };
  queue(writes, plan, fill, false);
}

}  // namespace

void queue_shuffle(WriteQueue& writes, const PermutePlan& plan, const Stream& stream) {
  if (plan.is_empty) return;
  const auto draw = [stream, n = plan.n](RowSlice slice, auto* out) {
    draw_rows(stream, n, slice, out);
  };
  queue(writes, plan, draw, false);
}

void queue_permute(WriteQueue& writes, const PermutePlan& plan, const IndexRows& perm, bool inverse,
                   bool check) {
  if (check && !plan.is_empty && queue_own_rows(writes, plan, perm, inverse, true)) return;
  if (check) check_permutations(perm, plan.n);
  if (plan.is_empty || queue_own_rows(writes, plan, perm, inverse, false) ||
      queue_across_lines(writes, plan, perm, inverse)) {
    return;
  }
  if (inverse && suits_inverting(plan)) return queue_gather_by_inverse(writes, plan, perm);
  const auto read = [perm, last = plan.n - 1](RowSlice slice, auto* out) {
    read_rows(perm, slice, last, out);
  };
  queue(writes, plan, read, inverse);
}

}  // namespace batchops::cpu
