#include "plan/randperm.h"

#include <algorithm>
#include <limits>

#include "core/bijection.h"

namespace batchops {

Stream plan_stream(const Strided& keys, Ints batch, int64_t row_offset, bool inverse) {
  checked_product(batch, "batch");
  require(
      keys.sizes.size() <= batch.size() && std::ranges::equal(keys.sizes, batch.first(keys.rank())),
      "key must be one integer, or have the shape of the first dims of ", batch, ", but has shape ",
      keys.sizes);
  const int64_t rows_per_key = checked_product(batch.subspan(keys.rank()), "batch");
  require(row_offset >= 0, "row_offset must not be negative, but is ", row_offset);
  require(row_offset - 1 <= INT64_MAX - rows_per_key, "row_offset ", row_offset,
          " numbers some rows past 2**63 - 1");
  return {reinterpret_cast<const int64_t*>(keys.data), rows_per_key, row_offset, inverse};
}

void require_first_k(int64_t k, int64_t n) {
  require(0 <= n && n <= kLongestRow, "n must be between 0 and 2**62, but is ", n);
  require(0 <= k && k <= n, "k must be between 0 and n = ", n, ", but is ", k);
}

RandpermPlan plan_randperm(const Stream& stream, Ints batch, int64_t n, int64_t k, IntegerType type,
                           bool sort) {
  require_first_k(k, n);
  const uint64_t largest = visit_integer_type(type, []<typename Integer>(Integer) -> uint64_t {
    return std::numeric_limits<Integer>::max();
  });
  require(n == 0 || static_cast<uint64_t>(n - 1) <= largest, "dtype is too small for n = ", n,
          ": it holds indices up to ", largest);
  return {stream, checked_product(batch, "batch"), n, k, type, sort};
}

}  // namespace batchops
