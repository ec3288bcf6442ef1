// The parts of the batchops._C module, which holds whatever native code takes no tensor.
#pragma once

#include <pybind11/pybind11.h>

namespace batchops {

void bind_guards(pybind11::module_& module);
void bind_isa(pybind11::module_& module);
void bind_sequences(pybind11::module_& module);
void bind_strides(pybind11::module_& module);
void bind_weights(pybind11::module_& module);

}  // namespace batchops
