// The derivative ops: checks the arguments, finds the plan and runs it.
#include <algorithm>
#include <memory>

#include "abi/boxing.h"
#include "abi/text.h"
#include "ops/derivatives/operands.h"
#include "ops/gpu/derivatives/run.h"
#include "plan/derivatives/cache.h"

namespace batchops::derivatives {
namespace {

using Tensors = std::vector<Tensor>;
using Shapes = std::vector<std::vector<int64_t>>;

// The arguments that all the ops take, checked against each other.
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

  std::shared_ptr<const Planned> plan(const Task& task) const {
    return find_plan(task, program_.view(), input_widths_, parameter_shapes_, processor_for(task));
  }

  // The emulator's tensors count as on a GPU, but no GPU kernel reads each sample's own matrices.
  Processor processor_for(const Task& task) const {
    const bool has_gpu_kernel = task.kind != Task::Kind::kParameterJacobianBackward;
    return has_gpu_kernel && is_on_gpu(inputs_[0]) ? Processor::kGpu : Processor::kCpu;
  }

  void check_gradients(const Tensors& gradients, const Shapes& shapes) const {
    require(gradients.size() == shapes.size(), "gradients must hold ", shapes.size(),
            " tensors, but holds ", gradients.size());
    for (size_t i = 0; i < shapes.size(); ++i) {
      check_tensor(gradients[i], "gradients", i);
      require(std::ranges::equal(shape_of(gradients[i]), shapes[i]), "gradients[", i,
              "] must have shape ", Ints(shapes[i]), ", but has ", shape_of(gradients[i]));
    }
  }

  Shapes result_shapes(const Program& program) const {
    Shapes shapes;
    for (const Quantity each : program.want) shapes.push_back(batched(result_shape(program, each)));
    return shapes;
  }

  Shapes jacobian_shapes(const Program& program, Ints chosen) const {
    const int64_t outputs = program.outputs.size();
    Shapes shapes;
    for (const int64_t i : chosen) {
      std::vector<int64_t>& shape = shapes.emplace_back(batched({&outputs, 1}));
      shape.insert(shape.end(), parameter_shapes_[i].begin(), parameter_shapes_[i].end());
    }
    return shapes;
  }

  Tensors allocate_all(const Shapes& shapes) const {
    Tensors results;
    for (const std::vector<int64_t>& shape : shapes) results.push_back(allocate(shape));
    if (results.size() > 1) prefer_huge_pages(results);
    return results;
  }

  // Runs either backward. The gradients are matrices if the task has Jacobians, and else are
  // loaded.
  Tensors run_backward(const Plan& plan, const Task& task, const Tensors& gradients) const {
    const Ints chosen = task.gradients;
    const int64_t input_count = inputs_.size();
    Tensors results;
    for (const int64_t i : chosen) {
      results.push_back(
          allocate(shape_of(i < input_count ? inputs_[i] : parameters_[i - input_count])));
    }
    prefer_huge_pages(results);
    const size_t per_sample = std::ranges::lower_bound(chosen, input_count) - chosen.begin();
    if (processor_for(task) == Processor::kGpu) {
      gpu::PlanTensors tensors{inputs_, parameters_, gradients};
      tensors.stores.assign(results.begin(), results.begin() + per_sample);
      for (size_t i = per_sample; i < chosen.size(); ++i) {
        tensors.outers.emplace(chosen[i] - input_count, results[i]);
      }
      gpu::run_plan(plan, std::move(tensors));
      return results;
    }
    run(std::span(gradients).subspan(task.jacobians.size()), {results.data(), per_sample},
        [&]<typename T, typename Stored>(cpu::Batch<T>& work, Stored) {
          for (size_t i = 0; i < task.jacobians.size(); ++i) {
            work.own_matrices.resize(parameters_.size());
            work.own_matrices[task.jacobians[i]] = rows_to_read<Stored>(gradients[i], batch.size());
          }
          std::vector<T*> by_parameter(parameters_.size());
          std::vector<WholeResult<Stored>> sums;
          for (size_t i = per_sample; i < chosen.size(); ++i) {
            by_parameter[chosen[i] - input_count] = sums.emplace_back(results[i]).data();
          }
          cpu::run_plan(plan, std::move(work), std::move(by_parameter));
          for (const WholeResult<Stored>& each : sums) each.finish();
        });
    return results;
  }

  std::vector<int64_t> batched(Ints sample_shape) const {
    std::vector<int64_t> shape(batch.size() + sample_shape.size());
    std::ranges::copy(sample_shape, std::ranges::copy(batch, shape.begin()).out);
    return shape;
  }

  Tensor allocate(Ints shape) const { return batchops::allocate(shape, dtype_, device_); }

  // Calls body(batch, Stored{}) with the inputs and `more_loads` to load, and `stores` to store.
  template <typename Body>
  void run(std::span<const Tensor> more_loads, std::span<const Tensor> stores,
           const Body& body) const {
    with_element_type(ScalarType(dtype_), [&]<typename Stored>(Stored stored) {
      cpu::Batch<Computed<Stored>> work;
      work.samples = product_of(batch);
      for (const std::span<const Tensor> loads : {std::span(inputs_), more_loads}) {
        for (const Tensor& each : loads) {
          work.loads.push_back(rows_to_read<Stored>(each, batch.size()));
        }
      }
      for (const Tensor& each : stores) {
        work.stores.push_back(rows_to_write<Stored>(each, batch.size()));
      }
      std::vector<cpu::Recycled<float>> converted;
      work.parameters.reserve(parameters_.size());
      for (const Tensor& each : parameters_) {
        work.parameters.push_back(weights_of<Stored>(each, converted));
      }
      work.converted_parameters = !converted.empty();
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
  const auto planned = call.plan({Task::Kind::kDerivatives});
  Tensors results = call.allocate_all(call.result_shapes(planned->program));
  if (is_on_gpu(inputs[0])) {
    gpu::run_plan(planned->plan, {.inputs = inputs, .parameters = parameters, .stores = results});
    return results;
  }
  call.run({}, results,
           [&](auto& batch, auto) { cpu::run_plan(planned->plan, std::move(batch), {}); });
  return results;
}

// `chosen` numbers the inputs and then the parameters.
Tensors derivatives_backward(StringHandle program, const Tensors& inputs, const Tensors& parameters,
                             const Tensors& gradients, const std::vector<int64_t>& chosen) {
  const Call call(program, inputs, parameters);
  const Task task{Task::Kind::kBackward, {}, chosen};
  const auto planned = call.plan(task);
  call.check_gradients(gradients, call.result_shapes(planned->program));
  return call.run_backward(planned->plan, task, gradients);
}

Tensors parameter_jacobian(StringHandle program, const Tensors& inputs, const Tensors& parameters,
                           const std::vector<int64_t>& chosen) {
  const Call call(program, inputs, parameters);
  const auto planned = call.plan({Task::Kind::kParameterJacobian, chosen});
  const int64_t outputs = planned->program.outputs.size();
  Tensors results = call.allocate_all(call.jacobian_shapes(planned->program, chosen));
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

// `gradients` are those of the Jacobians in the parameters that `jacobians` numbers.
Tensors parameter_jacobian_backward(StringHandle program, const Tensors& inputs,
                                    const Tensors& parameters, const Tensors& gradients,
                                    const std::vector<int64_t>& chosen,
                                    const std::vector<int64_t>& jacobians) {
  const Call call(program, inputs, parameters);
  require(device_of(inputs[0]) == Device{}, "inputs must be on the CPU");
  const Task task{Task::Kind::kParameterJacobianBackward, jacobians, chosen};
  const auto planned = call.plan(task);
  call.check_gradients(gradients, call.jacobian_shapes(planned->program, jacobians));
  return call.run_backward(planned->plan, task, gradients);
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
  library.def(
      "parameter_jacobian_backward(str program, Tensor[] inputs, Tensor[] parameters, "
      "Tensor[] gradients, int[] chosen, int[] jacobians) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, library) {
  library.impl("derivatives", boxed<derivatives>);
  library.impl("derivatives_backward", boxed<derivatives_backward>);
  library.impl("parameter_jacobian", boxed<parameter_jacobian>);
  library.impl("parameter_jacobian_backward", boxed<parameter_jacobian_backward>);
}

}  // namespace batchops::derivatives
