// Gives a kernel any number of tensors, as addresses among its buffers.
#pragma once

#include "abi/tensors.h"
#include "gpu/derivative_params.h"

namespace batchops::gpu {

class Bindings {
 public:
  // CUDA reaches every tensor by its distance from this one.
  explicit Bindings(const Tensor& first);

  Address add(const Tensor& tensor);

  // Binds tensors of one dtype, leaving room for `spare` more. If Metal has too few buffers, the
  // last ones are replaced by contiguous stand-ins that share one. Those before `first_result` are
  // copied in now, and the others out by copy_results_out.
  std::vector<Address> add_all(std::span<Tensor> tensors, size_t first_result, size_t spare);
  void copy_results_out() const;

  std::vector<Tensor> buffers() const;

 private:
  bool is_metal_;
  std::vector<Tensor> buffers_;
  std::vector<std::pair<Tensor, Tensor>> results_and_stand_ins_;
};

}  // namespace batchops::gpu
