#include "plan/strided.h"

#include <algorithm>
#include <functional>

namespace batchops {
namespace {

bool is_empty(const Strided& tensor) { return std::ranges::count(tensor.sizes, 0) > 0; }

}  // namespace

int64_t span_bytes(const Strided& tensor) {
  int64_t span = tensor.element_bytes;
  for (int64_t dim = 0; dim < tensor.rank(); ++dim)
    span += (tensor.sizes[dim] - 1) * tensor.step(dim);
  return span;
}

int64_t checked_product(Ints sizes, std::string_view name) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    require(size >= 0, name, " must not be negative, but is ", sizes);
    require(!__builtin_mul_overflow(product, size, &product), name, " ", sizes,
            " is too large to allocate");
  }
  return product;
}

bool is_same_view(const Strided& a, const Strided& b) {
  if (a.buffer != b.buffer || a.data != b.data || a.element_bytes != b.element_bytes ||
      !std::ranges::equal(a.sizes, b.sizes)) {
    return false;
  }
  for (int64_t dim = 0; dim < a.rank(); ++dim) {
    if (a.sizes[dim] > 1 && a.strides[dim] != b.strides[dim]) return false;
  }
  return true;
}

bool may_overlap(const Strided& a, const Strided& b) {
  return a.buffer == b.buffer && !is_empty(a) && !is_empty(b) &&
         std::less{}(a.data, b.data + span_bytes(b)) && std::less{}(b.data, a.data + span_bytes(a));
}

void require_writable(const Strided& tensor) {
  require(!may_overlap_itself(tensor.sizes, tensor.strides), tensor.name,
          " cannot be written, because its elements overlap in memory (it is expanded or "
          "unfolded: shape ",
          tensor.sizes, ", strides ", tensor.strides, "); clone it first");
}

}  // namespace batchops
