// The matrix products of a wide plan, done by torch on tiles that lie side by side.
#pragma once

#include "abi/tensors.h"
#include "ops/gpu/derivatives/commands.h"

namespace batchops::gpu {

class WideProducts {
 public:
  // `workspace` has a row of `lanes` numbers for each row that `commands` counts.
  WideProducts(const derivatives::Plan& plan, const CommandWriter& commands,
               std::span<const Tensor> parameters, Tensor workspace, int64_t lanes);

  // Leaves the bias and the gain to Command::kFinish.
  void multiply(const derivatives::Instruction& product, int64_t samples);

  // Adds to the gradient that starts at element `first` of `sums`.
  void add_outer(const derivatives::Instruction& outer, int64_t samples, const Tensor& sums,
                 int64_t first) const;

 private:
  const derivatives::Plan& plan_;
  const CommandWriter& commands_;
  std::vector<Tensor> parameters_;
  Tensor workspace_;
  int64_t lanes_;
};

// Those of a parameter. One with a single dim is a column.
inline int64_t columns_of(const Tensor& parameter) {
  return parameter.dim() == 2 ? parameter.size(1) : 1;
}

}  // namespace batchops::gpu
