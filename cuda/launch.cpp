// The CUDA kernel of batchops::_launch, and the only CUDA code that knows torch.
#include "launch.h"

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/macros.h>
#include <torch/csrc/stable/tensor.h>

#include "abi/text.h"

namespace batchops::gpu {
namespace {

using torch::stable::Tensor;

std::string launch(StringHandle name, std::vector<Tensor> buffers, Tensor params, int64_t blocks,
                   int64_t threads, int64_t shared_bytes) try {
  const std::string kernel(Text(name).view());
  const int32_t device = buffers.at(0).get_device_index();
  const torch::stable::accelerator::DeviceGuard guard(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  std::vector<void*> addresses;
  for (const Tensor& buffer : buffers) addresses.push_back(buffer.data_ptr());
  STD_CUDA_CHECK(launch_kernel(kernel, std::move(addresses), params.data_ptr(),
                               params.numel() * params.element_size(), blocks, threads,
                               shared_bytes, static_cast<cudaStream_t>(stream)));
  return "";
} catch (const std::exception& error) {
  return error.what();
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(batchops, CUDA, m) { m.impl("_launch", TORCH_BOX(&launch)); }

}  // namespace batchops::gpu
