// Nested loops over two strided buffers at once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace batchops {

// One loop, with its steps in bytes.
struct Axis {
  int64_t size, dst, src;

  bool is_packed(int64_t bytes) const { return size == 1 || (dst == bytes && src == bytes); }
};

struct Offsets {
  int64_t dst, src;
};

// Loops from the outermost to the innermost, as few as the strides allow.
class Nest {
 public:
  // Adds a loop inside the others.
  void append(Axis axis) {
    if (axis.size == 1) return;
    size_ *= axis.size;
    if (inner_.dst == axis.size * axis.dst && inner_.src == axis.size * axis.src) {
      axis.size *= inner_.size;
    } else if (inner_.size != 1) {
      outer_.push_back(inner_);
    }
    inner_ = axis;
  }

  int64_t size() const { return size_; }
  Axis innermost() const { return inner_; }

  int64_t depth() const { return outer_.size() + (inner_.size != 1); }

  std::vector<Axis> innermost_first() const {
    std::vector<Axis> axes(inner_.size != 1, inner_);
    axes.insert(axes.end(), outer_.rbegin(), outer_.rend());
    return axes;
  }

  Axis take_innermost() {
    const Axis taken = inner_;
    size_ /= taken.size;
    inner_ = outer_.empty() ? Axis{1, 0, 0} : outer_.back();
    if (!outer_.empty()) outer_.pop_back();
    return taken;
  }

  // Whether the innermost step alone reaches every position on this side.
  bool is_evenly_spaced(int64_t Axis::* side) const {
    int64_t expected = inner_.size * (inner_.*side);
    for (auto axis = outer_.rbegin(); axis != outer_.rend(); expected *= axis++->size) {
      if ((*axis).*side != expected) return false;
    }
    return true;
  }

  // The same loops, with positions `bytes` apart on one side.
  Nest with_packed(int64_t Axis::* side, int64_t bytes) const {
    Nest packed;
    int64_t step = size_ * bytes;
    const auto add = [&](Axis axis) {
      axis.*side = step /= axis.size;
      packed.append(axis);
    };
    std::for_each(outer_.begin(), outer_.end(), add);
    add(inner_);
    return packed;
  }

  Offsets offsets(int64_t position) const {
    Offsets total{0, 0};
    Axis axis = inner_;
    for (auto outer = outer_.rbegin(); outer != outer_.rend(); axis = *outer++) {
      total = {total.dst + position % axis.size * axis.dst,
               total.src + position % axis.size * axis.src};
      position /= axis.size;
    }
    return {total.dst + position * axis.dst, total.src + position * axis.src};
  }

  // Covers positions [first, first + count) with calls of visit(positions done, start, run), each
  // a stretch of the innermost loop.
  template <typename Visit>
  void for_each_run(int64_t first, int64_t count, const Visit& visit) const {
    int64_t room = outer_.empty() ? count : inner_.size - first % inner_.size;
    for (int64_t done = 0; done < count; done += room, room = inner_.size) {
      visit(done, offsets(first + done),
            Axis{std::min(room, count - done), inner_.dst, inner_.src});
    }
  }

  // The same, but with visit(positions done, start, runs, run) for several whole runs at once.
  template <typename Visit>
  void for_each_block(int64_t first, int64_t count, const Visit& visit) const {
    if (outer_.empty())
      return visit(0, offsets(first), Axis{1, 0, 0}, Axis{count, inner_.dst, inner_.src});
    for (int64_t done = 0; done < count;) {
      const int64_t position = first + done, left = count - done;
      Axis runs = outer_.back(), run = inner_;
      run.size = std::min(inner_.size - position % inner_.size, left);
      runs.size = run.size < inner_.size ? 1
                                         : std::min(runs.size - position / inner_.size % runs.size,
                                                    left / inner_.size);
      visit(done, offsets(position), runs, run);
      done += runs.size * run.size;
    }
  }

 private:
  std::vector<Axis> outer_;
  Axis inner_{1, 0, 0};
  int64_t size_ = 1;
};

}  // namespace batchops
