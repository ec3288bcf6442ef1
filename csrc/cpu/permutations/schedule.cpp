#include "cpu/permutations/schedule.h"

#include <numeric>

#include "cpu/permutations/square.h"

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
constexpr int64_t kShortestCycledLine = 512 << 10;
constexpr int64_t kLongestCycledSlice = 64 << 10;

constexpr int64_t kLargestCachedResult = 24 << 20;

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

// How many neighbouring lines, each with its own permutation, share a cache line of the source.
int64_t lines_interleaved(const PermutePlan& plan) {
  const int64_t step = plan.groups.innermost().src;
  const bool interleaved =
      plan.repeats.size() == 1 && step != 0 && step < plan.entries.innermost().src;
  return interleaved ? kCacheLineBytes / step : 0;
}

}  // namespace

Schedule choose_schedule(const PermutePlan& plan, bool scatter, int64_t threads) {
  const int64_t cell_bytes = plan.cell.bytes(), line_bytes = plan.n * cell_bytes;
  const int64_t repeats = plan.repeats.size(), lines = plan.groups.size() * repeats;
  const int64_t cell_work = ceil_div(cell_bytes, kBytesPerWork);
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

  const int64_t interleaved =
      std::min(lines_interleaved(plan), kStagedInterleavedBytes / line_bytes);
  // A long row of indices is kept only if it is small beside the data that it moves.
  const bool keep_indices = plan.k <= kIndicesPerTile || side_by_side || interleaved > 1 ||
                            (repeats > 1 && repeats * cell_bytes >= 8 * threads);
  // Threads that share a line also share its cache lines, so they do so only to balance the work
  // or to save scratch.
  const bool divides = lines % threads == 0 && (!plan.in_place || lines >= 2 * threads);
  const bool share_lines = !divides && lines < 4 * threads && plan.k >= 2 * schedule.entry_grain;
  if (!side_by_side && (share_lines || !keep_indices)) {
    schedule.method = share_lines ? Method::kSharedLines : Method::kLongLines;
    if (plan.in_place) schedule.stage = {1, line_bytes, cell_bytes, line_bytes};
    return schedule;
  }

  schedule.method = Method::kTiles;
  schedule.tile_groups = std::max(rows_per_tile(plan.k), std::min<int64_t>(interleaved, 16));
  if (side_by_side) {
    schedule.stage = {side_by_side, cell_bytes, kSquareRowBytes, plan.n * kSquareRowBytes};
  } else if (plan.in_place || (interleaved > 1 && !scatter && plan.k == plan.n && plan.n > 64)) {
    // An odd number of cache lines apart, so that interleaved lines use different cache sets.
    const int64_t step = interleaved > 1 && line_bytes >= 512
                             ? round_up(line_bytes, kCacheLineBytes) | kCacheLineBytes
                             : line_bytes;
    const int64_t count = std::clamp<int64_t>(std::max(kStagedBytes / step, interleaved), 1, lines);
    schedule.stage = {count, step, cell_bytes, count * step};
  }
  return schedule;
}

}  // namespace batchops::cpu
