// Times are estimated in vector multiply-adds, of which a core does about two a cycle.
#include "cpu/derivatives/strategy.h"

#include "cpu/derivatives/feature_lanes.h"
#include "cpu/derivatives/interpreter.h"
#include "cpu/derivatives/sample_lanes.h"

namespace batchops::cpu {
namespace {

constexpr int64_t kSmallTileBytes = 16 << 10;   // well inside a first-level cache
constexpr int64_t kLargeTileBytes = 512 << 10;  // inside most second-level caches
constexpr int64_t kLargestTileBytes = 32 << 20;
constexpr double kInstructionCost = 100, kForkCost = 25e3;
constexpr double kUncachedCost = 10;  // of a vector from beyond the second-level cache

struct Estimate {
  Strategy strategy;
  double time;
};

// The share of `bytes` that the second-level cache cannot keep.
double uncached(double bytes) { return bytes > kLargeTileBytes ? 1 - kLargeTileBytes / bytes : 0; }

template <typename T>
class Chooser {
  static constexpr int L = kLanes<T>;

 public:
  Chooser(const Plan& plan, const Batch<T>& batch) : plan_(plan), samples_(batch.samples) {
    std::vector<int64_t> largest;
    for (const Instruction& each : plan.instructions) {
      const int64_t area = int64_t{each.width} * each.depth, count = each.end - each.begin;
      own_matrices_ |= each.matrix.output != kNone;
      if (each.matrix.output != kNone) continue;
      if (each.op == Op::kOuter) {
        // Several outer products may reach one parameter, and each worker has one sum for it.
        largest.resize(std::max<size_t>(largest.size(), each.matrix.parameter + 1));
        gradients_ += std::max<int64_t>(area - largest[each.matrix.parameter], 0);
        largest[each.matrix.parameter] = std::max(area, largest[each.matrix.parameter]);
      }
      if (each.op == Op::kProduct) weights_ += area, weight_uses_ += area * count;
      if (each.op == Op::kProduct && each.matrix.transposed) {
        strided_ += area * count * uncached(4.0 * area * sizeof(T));
      }
      const int64_t touches = each.op == Op::kSum        ? 1 + count
                              : each.op == Op::kActivate ? 3
                                                         : count;
      touched_ += touches * (each.width + each.depth);
    }
    // Weights converted from a half type are in this thread's cache, far from any other.
    handing_over_ = batch.converted_parameters ? 3 * kUncachedCost * weights_ / L : 0;
    for (const auto* tables : {&plan.load_parts, &plan.store_parts}) {
      for (const std::vector<TablePart>& parts : *tables) {
        for (const auto [column, step, width, height] : parts) {
          columns_ += width * height;
          const int64_t squares = ceil_div(width, L) * ceil_div(height, L);
          const int64_t singly = 6 * width + 3 * width * height;
          moving_ +=
              30 + (height == 1 ? singly : std::min(singly, squares * (step == 1 ? 4 : 9 * L)));
        }
      }
    }
  }

  Strategy choose() const {
    Estimate best = feature_lanes(1, false);
    const auto consider = [&](const Estimate& other) {
      best = other.time < best.time ? other : best;
    };
    const bool fits = !own_matrices_ && group_bytes<T, SampleLanes<T>>(plan_) <= kLargestTileBytes;
    if (fits) consider(sample_lanes(1));
    if (best.time < 2 * kForkCost || thread_count() == 1) return best.strategy;
    best.time -= handing_over_;
    for (int64_t workers = thread_count(); workers > 1; workers = (workers + 1) / 2) {
      if (fits) consider(sample_lanes(workers));
      consider(feature_lanes(workers, false));
    }
    consider(feature_lanes(1, true));
    return best.strategy;
  }

 private:
  // Each worker reads the weights for each of its tiles, and adds to its own gradient sums. A tile
  // many times the size of the cache is slower still than its share of misses says.
  double overheads(int64_t tiles, int64_t tile_bytes, int64_t workers) const {
    const double moved = weights_ + 2 * gradients_;
    const double each_tile = moved / L * kUncachedCost * uncached(moved * sizeof(T));
    const double joining = kForkCost * (1 + workers / 8.0) +
                           kUncachedCost * gradients_ / L * (3 + 6 * uncached(gradients_));
    const double far =
        tile_bytes > 8 * kLargeTileBytes ? 3 * kUncachedCost * tile_bytes / kVectorBytes : 0;
    return tiles * each_tile + far + (workers > 1 ? joining : 0);
  }

  // Tiles of at most `most` groups, as even as they can be.
  static int64_t even_tiles(int64_t groups, int64_t most) {
    return ceil_div(groups, ceil_div(groups, most));
  }

  // A product runs best on a full panel of columns, which may come from groups or from pairs.
  Estimate sample_lanes(int64_t workers) const {
    const int64_t bytes = group_bytes<T, SampleLanes<T>>(plan_), all = ceil_div(samples_, L);
    int64_t most = kPanelColumns;
    while (2 * most * bytes <= kSmallTileBytes && most < 16) most *= 2;
    while (most > 1 && most * bytes > kLargeTileBytes &&
           most / 2 * weight_uses_ >= 2 * kPanelColumns * weights_) {
      most /= 2;
    }
    workers = std::min(workers, all);
    const int64_t groups = ceil_div(all, workers), tile = std::min(most, groups);
    const int64_t tiles = ceil_div(groups, tile);
    const double each_group = cost_per_sample(plan_) + 0.2 * strided_ +
                              (touched_ + 2 * columns_) * kUncachedCost * uncached(tile * bytes);
    // With under a panel of columns, a product waits on its scalars.
    const double thin = weight_uses_ * tile < 2 * weights_ ? weights_ : 0;
    const double each_tile = thin + kInstructionCost * plan_.instructions.size();
    return {{false, tile, workers},
            groups * each_group + tiles * each_tile + overheads(tiles, tile * bytes, workers)};
  }

  Estimate feature_lanes(int64_t workers, bool shares) const {
    constexpr int64_t kSourcesThatRepayPacking = 128;
    const int64_t bytes = group_bytes<T, FeatureLanes<T>>(plan_);
    const int64_t repays = ceil_div(kSourcesThatRepayPacking * weights_, weight_uses_ + 1);
    const int64_t most = std::clamp(std::max(kLargeTileBytes / 4 / bytes, repays), int64_t{1},
                                    1 + kLargestTileBytes / bytes);
    workers = std::min(workers, samples_);
    const int64_t samples = ceil_div(samples_, workers), tile = even_tiles(samples, most);
    const int64_t tiles = ceil_div(samples, tile), threads = shares ? thread_count() : 1;
    double each_tile = tile * moving_;
    each_tile += tile * touched_ / L * kUncachedCost * uncached(tile * bytes);
    for (const Instruction& each : plan_.instructions) {
      const int64_t count = (each.end - each.begin) * tile, vectors = ceil_div(each.width, L);
      const int64_t moved = count * (vectors + ceil_div(each.depth, L));
      double time = tile * vectors * cost_per_feature(each);
      if (each.matrix.output != kNone) {
        each_tile += count * (kInstructionCost + 6.0 * each.width * each.depth / L);
        continue;
      } else if (each.op == Op::kProduct) {
        time = each.depth == 1
                   ? 3 * each.width
                   : feature_product_cost<T>(each.width, each.depth, each.matrix.transposed, count);
      } else if (each.op == Op::kOuter) {
        time = (count + 3.0) * std::min(vectors * each.depth, each.width * ceil_div(each.depth, L));
      } else if (each.op == Op::kDots) {
        time = count * round_up(each.width, kDotRows) * dot_cost(ceil_div(each.depth, L));
      }
      if (shares && each.op != Op::kDots && each.depth > 1 && time > kLeastSharedWork) {
        time = time / threads + kForkCost + 6 * kUncachedCost * moved;
      }
      each_tile += time + 2 * kInstructionCost + (each.depth > 0 ? 4 * moved + 8 * count : 0);
    }
    return {{true, tile, workers, shares},
            1.1 * tiles * each_tile + overheads(tiles, tile * bytes, workers) / threads};
  }

  const Plan& plan_;
  const int64_t samples_;
  bool own_matrices_ = false;
  double handing_over_ = 0;  // what any use of other threads adds
  int64_t weights_ = 0;      // that products read
  int64_t weight_uses_ = 0;  // the same, counted once for each pair
  double strided_ = 0;       // those uses that walk down the columns of a large parameter
  int64_t gradients_ = 0;    // entries that outer products add to
  int64_t touched_ = 0;      // features that one sample's instructions read or write
  int64_t columns_ = 0;      // that are loaded or stored
  int64_t moving_ = 0;       // the time to load and store one sample, with features in the lanes
};

}  // namespace

template <typename T>
Strategy choose_strategy(const Plan& plan, const Batch<T>& batch) {
  return Chooser<T>(plan, batch).choose();
}

template Strategy choose_strategy(const Plan&, const Batch<float>&);
template Strategy choose_strategy(const Plan&, const Batch<double>&);

}  // namespace batchops::cpu
