// Asks the cache for lines that are about to be read or written at random, an order that the
// hardware cannot foresee and that memory serves slowly.
#pragma once

#include <bit>

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace batchops::cpu {

BATCHOPS_INLINE void fetch_range(const char* data, int64_t bytes, int64_t step = kCacheLineBytes) {
  for (int64_t offset = 0; offset < bytes; offset += step) __builtin_prefetch(data + offset);
}

// For lines of `n` entries, of which `used` are touched.
class LineFetcher {
 public:
  LineFetcher(int64_t n, int64_t used, int64_t line_step, int64_t entry_step) {
    const int64_t bytes = n * entry_step;
    if (0 < line_step && 4 * line_step <= kCacheLineBytes && kCacheLineBytes <= entry_step) {
      // Neighbouring lines share cache lines, so one in so many fetches for those further on.
      if (n > 8 * used || n > 1024) return;
      bytes_ = bytes, step_ = entry_step, ahead_ = 2 * kCacheLineBytes;
      skip_mask_ = std::bit_floor<uint64_t>(kCacheLineBytes / line_step) - 1;
    } else if (2 << 10 <= bytes && bytes <= 512 << 10 && bytes <= 32 * used) {
      bytes_ = bytes;
    }
  }

  bool is_idle() const { return bytes_ == 0; }

  BATCHOPS_INLINE void operator()(int64_t number, const char* line) const {
    if ((number & skip_mask_) == 0) fetch_range(line + ahead_, bytes_, step_);
  }

 private:
  int64_t bytes_ = 0, step_ = kCacheLineBytes, ahead_ = 0, skip_mask_ = 0;
};

}  // namespace batchops::cpu
