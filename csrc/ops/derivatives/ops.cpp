// The derivative ops: checks the arguments, finds the plan and runs it.
#include <algorithm>
#include <memory>

#include "ops/derivatives/operands.h"
#include "ops/gpu/derivatives/run.h"
#include "ops/text.h"
#include "plan/derivatives/cache.h"

namespace batchops::derivatives {
namespace {

using Tensors = std::vector<Tensor>;

// The arguments that all three ops take, checked against each other.
class Call {
 public:
  Call(StringHandle program, const Tensors& inputs, const Tensors& parameters)
      : program_(program), inputs_(inputs), parameters_(parameters) {
    require(!inputs.empty(), "inputs must hold at least one tensor");
    dtype_ = dtype_code(inputs[0]);
    device_ = device_of(inputs[0]);
    with_element_type(ScalarType(dtype_), [](auto) {});
    for (size_t i = 0; i < inputs.size(); ++i) {
      check_tensor(inputs[i], "inputs", i);
      const Ints shape = shape_of(inputs[i]);
      require(!shape.empty(), "inputs[", i, "] must have a dim of features");
      if (i == 0) batch = shape.first(shape.size() - 1);
      require(std::ranges::equal(shape.first(shape.size() - 1), batch), "inputs[", i,
              "] must have batch shape ", batch, ", but has shape ", shape);
      input_widths_.push_back(shape.back());
    }
    parameter_shapes_.reserve(parameters.size());
    for (size_t i = 0; i < parameters.size(); ++i) {
      check_tensor(parameters[i], "parameters", i);
      parameter_shapes_.push_back(shape_of(parameters[i]));
    }
  }

  void check_tensor(const Tensor& tensor, const char* list, size_t index) const {
    require(tensor.defined(), list, "[", index, "] must be a tensor");
    describe(tensor, list);
    if (device_of(tensor) != device_) require_same_device(inputs_[0], "inputs[0]", tensor, list);
    if (dtype_code(tensor) != dtype_) {
      refuse(list, "[", index, "] must have the dtype of inputs[0], ", toString(ScalarType(dtype_)),
             ", but has ", toString(ScalarType(dtype_code(tensor))));
    }
  }

  std::shared_ptr<const Planned> plan(Task task, Ints chosen) const {
    return find_plan(task, program_.view(), input_widths_, parameter_shapes_, chosen);
  }

  std::vector<int64_t> batched(Ints sample_shape) const {
    std::vector<int64_t> shape(batch.size() + sample_shape.size());
    std::ranges::copy(sample_shape, std::ranges::copy(batch, shape.begin()).out);
    return shape;
  }

  Tensor allocate(Ints shape) const { return batchops::allocate(shape, dtype_, device_); }

  // Calls body(batch, Stored{}) with the inputs and `more_loads` to load, and `stores` to store.
  template <typename Body>
  void run(const Tensors& more_loads, std::span<const Tensor> stores, const Body& body) const {
    with_element_type(ScalarType(dtype_), [&]<typename Stored>(Stored stored) {
      cpu::Batch<Computed<Stored>> work;
      work.samples = product_of(batch);
      for (const Tensors* loads : {&inputs_, &more_loads}) {
        for (const Tensor& each : *loads) {
          work.loads.push_back(rows_to_read<Stored>(each, batch.size()));
        }
      }
      for (const Tensor& each : stores) {
        work.stores.push_back(rows_to_write<Stored>(each, batch.size()));
      }
      std::vector<std::vector<Computed<Stored>>> converted;
      work.parameters.reserve(parameters_.size());
      for (const Tensor& each : parameters_) {
        work.parameters.push_back(weights_of<Stored>(each, converted));
      }
      body(work, stored);
    });
  }

  Ints batch;

 private:
  Text program_;
  const Tensors &inputs_, &parameters_;
  int32_t dtype_;
  Device device_;
  std::vector<int64_t> input_widths_;
  std::vector<Ints> parameter_shapes_;
};

Tensors derivatives(StringHandle program, const Tensors& inputs, const Tensors& parameters) {
  const Call call(program, inputs, parameters);
  const auto planned = call.plan(Task::kDerivatives, {});
  Tensors results;
  for (const Quantity quantity : planned->program.want) {
    results.push_back(call.allocate(call.batched(result_shape(planned->program, quantity))));
  }
  if (is_on_gpu(inputs[0])) {
    gpu::run_plan(planned->plan, {.inputs = inputs, .parameters = parameters, .stores = results});
    return results;
  }
  call.run({}, results, [&](const auto& batch, auto) { cpu::run_plan(planned->plan, batch, {}); });
  return results;
}

// `chosen` numbers the inputs and then the parameters.
Tensors derivatives_backward(StringHandle program, const Tensors& inputs, const Tensors& parameters,
                             const Tensors& gradients, const std::vector<int64_t>& chosen) {
  const Call call(program, inputs, parameters);
  const auto planned = call.plan(Task::kBackward, chosen);
  const std::vector<Quantity>& want = planned->program.want;
  require(gradients.size() == want.size(), "gradients must hold ", want.size(),
          " tensors, but holds ", gradients.size());
  for (size_t i = 0; i < want.size(); ++i) {
    call.check_tensor(gradients[i], "gradients", i);
    const std::vector<int64_t> shape = call.batched(result_shape(planned->program, want[i]));
    require(std::ranges::equal(shape_of(gradients[i]), shape), "gradients[", i,
            "] must have shape ", Ints(shape), ", but has ", shape_of(gradients[i]));
  }

  const int64_t input_count = inputs.size();
  Tensors results;
  for (const int64_t i : chosen) {
    results.push_back(
        call.allocate(shape_of(i < input_count ? inputs[i] : parameters[i - input_count])));
  }
  const size_t per_sample = std::ranges::lower_bound(chosen, input_count) - chosen.begin();
  if (is_on_gpu(inputs[0])) {
    gpu::PlanTensors tensors{inputs, parameters, gradients};
    tensors.stores.assign(results.begin(), results.begin() + per_sample);
    for (size_t i = per_sample; i < chosen.size(); ++i) {
      tensors.outers.emplace(chosen[i] - input_count, results[i]);
    }
    gpu::run_plan(planned->plan, std::move(tensors));
    return results;
  }
  call.run(gradients, {results.data(), per_sample},
           [&]<typename T, typename Stored>(const cpu::Batch<T>& batch, Stored) {
             std::vector<std::vector<T>> sums(chosen.size());
             std::vector<T*> by_parameter(parameters.size());
             for (size_t i = per_sample; i < chosen.size(); ++i) {
               sums[i].resize(results[i].numel());
               by_parameter[chosen[i] - input_count] = sums[i].data();
             }
             cpu::run_plan<T>(planned->plan, batch, by_parameter);
             for (size_t i = per_sample; i < chosen.size(); ++i) {
               std::ranges::copy(sums[i], static_cast<Stored*>(results[i].mutable_data_ptr()));
             }
           });
  return results;
}

Tensors parameter_jacobian(StringHandle program, const Tensors& inputs, const Tensors& parameters,
                           const std::vector<int64_t>& chosen) {
  const Call call(program, inputs, parameters);
  const auto planned = call.plan(Task::kParameterJacobian, chosen);
  const int64_t outputs = planned->program.outputs.size();
  Tensors results;
  for (const int64_t i : chosen) {
    std::vector<int64_t> shape = call.batched({&outputs, 1});
    for (const int64_t size : shape_of(parameters[i])) shape.push_back(size);
    results.push_back(call.allocate(shape));
  }
  if (is_on_gpu(inputs[0])) {
    gpu::PlanTensors tensors{.inputs = inputs, .parameters = parameters, .each_sample = true};
    for (size_t i = 0; i < chosen.size(); ++i) tensors.outers.emplace(chosen[i], results[i]);
    gpu::run_plan(planned->plan, std::move(tensors));
    return results;
  }
  call.run({}, results, [&](const auto& batch, auto) {
    cpu::run_parameter_jacobian(planned->plan, batch, chosen, outputs);
  });
  return results;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(batchops, library) {
  library.def("derivatives(str program, Tensor[] inputs, Tensor[] parameters) -> Tensor[]");
  library.def(
      "derivatives_backward(str program, Tensor[] inputs, Tensor[] parameters, "
      "Tensor[] gradients, int[] chosen) -> Tensor[]");
  library.def(
      "parameter_jacobian(str program, Tensor[] inputs, Tensor[] parameters, int[] chosen) "
      "-> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, library) {
  library.impl("derivatives", TORCH_BOX(&derivatives));
  library.impl("derivatives_backward", TORCH_BOX(&derivatives_backward));
  library.impl("parameter_jacobian", TORCH_BOX(&parameter_jacobian));
}

}  // namespace batchops::derivatives
