// The op library's own test of a layout, for writes that go through autograd instead of an op.
#include <pybind11/stl.h>

#include "module/bindings.h"
#include "plan/strided.h"

namespace batchops {

void bind_strides(pybind11::module_& module) {
  module.def("may_overlap_itself",
             [](const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides) {
               return sizes.size() != strides.size() || may_overlap_itself(sizes, strides);
             });
}

}  // namespace batchops
