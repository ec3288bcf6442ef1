// Registers a C++ function as the kernel of an op, so that its refusals reach Python as ValueError.
#pragma once

#include <torch/csrc/stable/library.h>

#include <stdexcept>

namespace batchops {

[[noreturn]] void raise_value_error(const char* message);

template <auto Function>
void boxed(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    TORCH_BOX(Function)(stack, arguments, results);
  } catch (const std::invalid_argument& refusal) {
    raise_value_error(refusal.what());
  }
}

}  // namespace batchops
