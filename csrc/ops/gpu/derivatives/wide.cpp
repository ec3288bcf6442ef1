#include "ops/gpu/derivatives/wide.h"

#include <array>

#include "ops/gpu/derivatives/bindings.h"

namespace batchops::gpu {
namespace {

using derivatives::Instruction;
using derivatives::Pair;

using Two = std::array<int64_t, 2>;

// result = left @ right.T + addend. Unlike addmm, `linear` can be called through the stable ABI.
void linear_into(const Tensor& result, const Tensor& left, const Tensor& right,
                 const std::optional<Tensor>& addend) {
  namespace abi = torch::stable::detail;
  // On macOS 14, a product written into part of a tensor is lost.
  const bool direct = platform_of(result) != Platform::kMetal;
  const Tensor out =
      direct ? result : allocate(shape_of(result), dtype_code(result), device_of(result));
  StableIValue stack[] = {abi::from(left), abi::from(right), abi::from(addend), abi::from(out)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::linear", "out", stack, TORCH_ABI_VERSION));
  const Tensor written = abi::to<Tensor>(stack[0]);
  if (!direct) copy_into(result, written);
}

}  // namespace

WideProducts::WideProducts(const derivatives::Plan& plan, const CommandWriter& commands,
                           std::span<const Tensor> parameters, Tensor workspace, int64_t lanes)
    : plan_(plan),
      commands_(commands),
      parameters_(parameters.begin(), parameters.end()),
      workspace_(std::move(workspace)),
      lanes_(lanes) {}

void WideProducts::multiply(const Instruction& product, int64_t samples) {
  const derivatives::Matrix& m = product.matrix;
  Tensor& parameter = parameters_[m.parameter];
  if (!parameter.is_contiguous() || dtype_code(parameter) != dtype_code(workspace_)) {
    parameter = copy_of(parameter, dtype_code(workspace_));
  }
  const Two steps = m.transposed ? Two{1, columns_of(parameter)} : Two{columns_of(parameter), 1};
  const Tensor weights = view_of(parameter, Two{product.width, product.depth}, steps,
                                 m.row * steps[0] + m.column * steps[1]);
  for (const Pair& pair : items_of(plan_.pairs, product)) {
    const int64_t target = commands_.row_of(pair.left), source = commands_.row_of(pair.right);
    linear_into(view_of(workspace_, Two{product.width, samples}, Two{lanes_, 1}, target * lanes_),
                weights,
                view_of(workspace_, Two{samples, product.depth}, Two{1, lanes_}, source * lanes_),
                std::nullopt);
  }
}

void WideProducts::add_outer(const Instruction& outer, int64_t samples, const Tensor& sums,
                             int64_t first) const {
  const derivatives::Matrix& m = outer.matrix;
  const int64_t step = columns_of(parameters_[m.parameter]);
  const Tensor gradient =
      view_of(sums, Two{outer.width, outer.depth}, Two{step, 1}, first + m.row * step + m.column);
  const auto rows = [&](int slot, int64_t count) {
    return view_of(workspace_, Two{count, samples}, Two{lanes_, 1},
                   commands_.row_of(slot) * lanes_);
  };
  for (const Pair& pair : items_of(plan_.pairs, outer)) {
    linear_into(gradient, rows(pair.left, outer.width), rows(pair.right, outer.depth), gradient);
  }
}

}  // namespace batchops::gpu
