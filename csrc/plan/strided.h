// A tensor's memory, described without torch.
#pragma once

#include <algorithm>
#include <string_view>

#include "plan/require.h"

namespace batchops {

struct Strided {
  std::string_view name;  // for error messages
  char* data;
  Ints sizes, strides;
  int64_t element_bytes;
  // Metal has no addresses, only offsets from a buffer, and `data` is this plus the offset. It is
  // null elsewhere.
  const char* buffer = nullptr;

  int64_t rank() const { return sizes.size(); }
  int64_t step(int64_t dim) const { return strides[dim] * element_bytes; }
};

// The product of `sizes`; refuses negative sizes and overflow.
int64_t checked_product(Ints sizes, std::string_view name);

// From the first byte of a tensor that is not empty to just past its last.
int64_t span_bytes(const Strided& tensor);

bool is_same_view(const Strided& a, const Strided& b);

// Whether the address ranges of the two intersect.
bool may_overlap(const Strided& a, const Strided& b);

// Each dim has to step past all that the dims with smaller strides reach.
inline bool may_overlap_itself(Ints sizes, Ints strides) {
  if (std::ranges::count(sizes, 0) > 0) return false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    int64_t reach = 0;
    for (size_t other = 0; other < sizes.size(); ++other) {
      if (other != dim && strides[other] <= strides[dim])
        reach += (sizes[other] - 1) * strides[other];
    }
    if (sizes[dim] > 1 && strides[dim] <= reach) return true;
  }
  return false;
}

// Refuses a tensor in which several elements may share memory.
void require_writable(const Strided& tensor);

enum class IntegerType { kInt8, kUInt8, kInt16, kUInt16, kInt32, kUInt32, kInt64, kUInt64 };

// Calls `visit` with a zero of that type.
template <typename Visit>
auto visit_integer_type(IntegerType type, const Visit& visit) {
  switch (type) {
    case IntegerType::kInt8:
      return visit(int8_t{});
    case IntegerType::kUInt8:
      return visit(uint8_t{});
    case IntegerType::kInt16:
      return visit(int16_t{});
    case IntegerType::kUInt16:
      return visit(uint16_t{});
    case IntegerType::kInt32:
      return visit(int32_t{});
    case IntegerType::kUInt32:
      return visit(uint32_t{});
    case IntegerType::kUInt64:
      return visit(uint64_t{});
    default:
      return visit(int64_t{});
  }
}

}  // namespace batchops
