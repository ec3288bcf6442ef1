// A layer program and its request, as python/batchops/_derivatives/encoding.py writes them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/activations.h"
#include "plan/require.h"

namespace batchops::derivatives {

constexpr int kNone = -1;

struct Activation {
  Function function = Function::kTanh;
  double a = 0, b = 0;
};

// Features [from, from + length) of `source`, placed at `to`.
struct Piece {
  int source, from, to, length;
};

struct Step {
  enum class Kind { kInput, kParameter, kLinear, kActivation, kAdd, kMultiply, kColumns };
  Kind kind = Kind::kInput;
  int width = 0;
  int source = kNone, other = kNone;  // earlier steps
  int tensor = kNone;                 // an input, a parameter or a weight
  int bias = kNone;
  Activation activation;
  std::vector<Piece> pieces;
};

enum class Quantity { kValue, kJacobian, kDivergence, kLaplacian, kHessianDiagonal, kHessian };

struct Program {
  std::vector<Step> steps;
  std::vector<Quantity> want;
  std::vector<int> wrt, outputs;
};

// Refuses text that is malformed or whose steps do not fit together.
Program parse_program(std::string_view text);

// Refuses tensors that do not fit the program.
void check_shapes(const Program& program, Ints input_widths, std::span<const Ints> parameters);

// The shape of one sample's result.
std::vector<int64_t> result_shape(const Program& program, Quantity quantity);

}  // namespace batchops::derivatives
