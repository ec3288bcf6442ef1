#include "module/bindings.h"

PYBIND11_MODULE(_C, module) {
  batchops::bind_guards(module);
  batchops::bind_isa(module);
  batchops::bind_sequences(module);
  batchops::bind_strides(module);
  batchops::bind_weights(module);
}
