// The op's own reading of a mode, for the records and the sharded tensors of shuffle_weights_.
#include "plan/weights.h"

#include <pybind11/stl.h>

#include "module/bindings.h"

namespace batchops {

void bind_weights(pybind11::module_& module) {
  using Shape = std::vector<int64_t>;
  module.def("weight_mode", [](const Shape& shape, std::string_view conv, std::string_view linear) {
    require_modes(conv, linear);
    return default_mode(shape, conv, linear);
  });
  module.def("weight_roles", [](std::string_view name, const Shape& shape, std::string_view mode) {
    const ModeDims dims = dims_of_mode(name, shape, mode);
    return std::pair(dims.dim, dims.per);
  });
}

}  // namespace batchops
