#include "cpu/permutations/schedule.h"

#include <numeric>

#include "cpu/permutations/square.h"
#include "cpu/permutations/tile.h"

namespace batchops::cpu {
namespace {

// Work is counted in cells, with a long cell as one for each this many bytes.
constexpr int64_t kBytesPerWork = 32;
constexpr int64_t kWorkPerThread = 4096;

// Short lines are staged several at a time, up to this many bytes.
constexpr int64_t kStagedBytes = 16 << 10;

// Cycles beat staging once cells are a few cache lines long and a line outgrows the cache.
constexpr int64_t kShortestCycledCell = 256;
constexpr int64_t kShortestCycledLine = 512 << 10;
constexpr int64_t kLongestCycledSlice = 64 << 10;

constexpr int64_t kReusedBytes = 128 << 10;
constexpr int64_t kLargestCachedResult = 24 << 20;

// Rows of scratch this far apart use different cache sets.
int64_t odd_cache_lines(int64_t at_least) {
  return round_up(at_least, kCacheLineBytes) | kCacheLineBytes;
}

bool suits_cycles(const PermutePlan& plan) {
  return plan.in_place && plan.cell.pieces.size == 1 && plan.cell.bytes() >= kShortestCycledCell &&
         plan.n * plan.cell.bytes() >= kShortestCycledLine &&
         plan.entries.is_evenly_spaced(&Axis::dst);
}

// Lines that share a permutation can be staged side by side, so that one index moves a vector.
int64_t lines_side_by_side(const PermutePlan& plan, bool scatter, int64_t threads) {
  const int64_t bytes = plan.cell.bytes();
  if (scatter || kSquareRowBytes % (2 * bytes) != 0 || plan.cell.pieces.size > 1) return 0;
  const int64_t side = kSquareRowBytes / bytes;
  const bool enough_lines = plan.repeats.innermost().size >= side &&
                            plan.repeats.size() * plan.groups.size() >= 2 * side * threads;
  const bool packed =
      plan.entries.innermost().is_packed(bytes) && plan.entries.innermost().size == plan.n;
  return enough_lines && packed && plan.n > 64 && 2 * plan.k >= plan.n ? side : 0;
}

bool groups_are_innermost(const PermutePlan& plan, int64_t Axis::* side) {
  const int64_t step = plan.groups.innermost().*side;
  return step != 0 && step < plan.entries.innermost().*side &&
         (plan.repeats.size() == 1 || step < plan.repeats.innermost().*side);
}

int64_t groups_span(const PermutePlan& plan) {
  return plan.groups.innermost().size * plan.groups.innermost().dst;
}

// Whether a tile's lines should be neighbouring groups, rather than the repeats of one.
bool tiles_cross_groups(const PermutePlan& plan) {
  const int64_t groups = plan.groups.innermost().size, repeats = plan.repeats.size();
  const bool share_cache_lines = groups_are_innermost(plan, &Axis::dst) ||
                                 (groups_are_innermost(plan, &Axis::src) &&
                                  plan.entries.innermost().dst < plan.repeats.innermost().dst);
  const bool repeats_make_tiny_tiles = groups > repeats && repeats * plan.k <= 128;
  return repeats == 1 || repeats_make_tiny_tiles ||
         (share_cache_lines && (groups >= 8 || groups * plan.k >= 1024) && groups * plan.k >= 64);
}

// Where the next group reads the same cache lines, few enough repeats that those are still cached.
int64_t repeats_at_once(const PermutePlan& plan) {
  if (!groups_are_innermost(plan, &Axis::src)) return plan.repeats.size();
  return round_up(ceil_div(kReusedBytes / kCacheLineBytes, plan.n), 32);
}

// How many neighbouring lines, each with its own permutation, share a cache line of the source.
int64_t lines_interleaved(const PermutePlan& plan) {
  const int64_t step = plan.groups.innermost().src;
  return groups_are_innermost(plan, &Axis::src) ? kCacheLineBytes / step : 0;
}

// Threads that take neighbouring groups should not be writing to the same cache lines.
bool splits_by_group(const PermutePlan& plan, int64_t threads) {
  const int64_t groups = plan.groups.size(), repeats = plan.repeats.size();
  const bool crowded =
      groups_are_innermost(plan, &Axis::dst) && groups_span(plan) < 8 * kCacheLineBytes * threads;
  return crowded ? repeats == 1 : groups >= std::min(8 * threads, repeats);
}

}  // namespace

int64_t staged_line_step(int64_t line_bytes) {
  return line_bytes >= 512 ? odd_cache_lines(line_bytes) : line_bytes;
}

int64_t columns_per_band(const PermutePlan& plan) {
  const Axis columns = plan.repeats.innermost(), rows = plan.entries.innermost();
  const int64_t bytes = plan.cell.bytes();
  const bool is_transposed = columns.size > 1 && columns.dst == bytes && rows.src < columns.src;
  // Squares need a packed source, and without them only a line that outgrows the cache gains.
  const bool gains =
      plan.n * rows.src >= kReusedBytes ||
      (rows.src == bytes && std::min(plan.n, columns.size) * bytes >= kSquareRowBytes);
  if (!(is_transposed && gains && plan.cell.is_word() && 2 * plan.k >= plan.n)) return 0;
  return std::min(odd_cache_lines(std::max(kReusedBytes / plan.n, 2 * kCacheLineBytes)) / bytes,
                  columns.size);
}

bool suits_inverting(const PermutePlan& plan) {
  return plan.groups.size() == 1 && plan.repeats.size() >= 16 && plan.k == plan.n &&
         plan.n <= kLongestNarrowRow;
}

Schedule choose_schedule(const PermutePlan& plan, bool scatter, int64_t threads) {
  const int64_t cell_bytes = plan.cell.bytes(), line_bytes = plan.n * cell_bytes;
  const int64_t repeats = plan.repeats.size(), lines = plan.groups.size() * repeats;
  const int64_t cell_work = ceil_div(cell_bytes, kBytesPerWork);
  const bool is_band =
      plan.cell.pieces.size > 1 && plan.cell.pieces.src > plan.entries.innermost().src;
  // Finding an entry of an uneven line takes divisions, which cost more than packing the line.
  const bool is_uneven =
      !scatter && 8 * plan.k >= plan.n && !plan.entries.is_evenly_spaced(&Axis::src);
  const bool staged = plan.in_place || is_band || is_uneven;
  Schedule schedule{};
  schedule.entry_grain = ceil_div(kWorkPerThread, cell_work);
  schedule.line_grain = ceil_div(kWorkPerThread, plan.k * cell_work + 4);
  const int64_t side_by_side = lines_side_by_side(plan, scatter, threads);
  schedule.bypass_cache = !plan.in_place && lines * plan.k * cell_bytes > kLargestCachedResult &&
                          (side_by_side || plan.cell.piece_bytes >= 4 * kCacheLineBytes);

  if (suits_cycles(plan)) {
    const int64_t for_balance = threads / std::gcd(threads, lines);
    schedule.method = Method::kCycles;
    schedule.cell_slices = round_up(ceil_div(cell_bytes, kLongestCycledSlice),
                                    std::min(for_balance, cell_bytes / (kShortestCycledCell / 2)));
    return schedule;
  }

  const int64_t interleaved = std::min(lines_interleaved(plan), kMostStagedBytes / line_bytes);
  // A long row of indices is kept only if it is small beside the data that it moves.
  const bool keep_indices = plan.k <= kIndicesPerTile || side_by_side || interleaved > 1 ||
                            (repeats > 1 && repeats * cell_bytes >= 8 * threads);
  // Threads that share a line also share its cache lines, so they do so only to balance the work
  // or to save scratch.
  const bool divides = lines % threads == 0 && (!staged || lines >= 2 * threads);
  // But where lines interleave in the destination, it is sharing them out that shares cache lines.
  const bool tangled = threads > 1 && groups_are_innermost(plan, &Axis::dst) && repeats == 1 &&
                       (interleaved <= 1 || groups_span(plan) < 2 * kCacheLineBytes * threads);
  const bool share_lines =
      (tangled || (!divides && lines < 4 * threads)) && plan.k >= 2 * schedule.entry_grain;
  if (!side_by_side && (share_lines || !keep_indices)) {
    schedule.method = share_lines ? Method::kSharedLines : Method::kLongLines;
    if (staged) schedule.stage = {1, line_bytes, cell_bytes, line_bytes};
    return schedule;
  }

  schedule.method = Method::kTiles;
  schedule.split_by_group = splits_by_group(plan, threads);
  schedule.tiles_cross_groups = tiles_cross_groups(plan);
  schedule.tile_repeats = repeats_at_once(plan);
  schedule.tile_groups = std::max(rows_per_tile(plan.k), std::min<int64_t>(interleaved, 16));
  if (side_by_side) {
    schedule.stage = {side_by_side, cell_bytes, kSquareRowBytes, plan.n * kSquareRowBytes};
  } else if (staged ||
             (interleaved > 1 && !scatter && plan.k == plan.n && plan.n > kLongestUnstagedLine)) {
    const int64_t step = interleaved > 1 ? staged_line_step(line_bytes) : line_bytes;
    const int64_t count = std::clamp<int64_t>(std::max(kStagedBytes / step, interleaved), 1, lines);
    schedule.stage = {count, step, cell_bytes, count * step};
  }
  return schedule;
}

}  // namespace batchops::cpu
