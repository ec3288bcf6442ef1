#include "abi/boxing.h"

#include <pybind11/pybind11.h>

namespace batchops {

// From 2.15, torch turns every standard exception into a RuntimeError, and its own ValueError is
// outside the stable ABI. Every release lets pybind11's exceptions through.
void raise_value_error(const char* message) { throw pybind11::value_error(message); }

}  // namespace batchops
