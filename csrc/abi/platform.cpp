#include "abi/platform.h"

#include <torch/csrc/stable/library.h>

#include <atomic>

#include "abi/text.h"

namespace batchops {
namespace {

// The emulator in tests/ sends CPU tensors through the GPU launchers.
std::atomic<Platform> platform_of_cpu_tensors = Platform::kCpu;

void route_cpu_tensors_to(StringHandle handle) {
  const Text text(handle);
  const std::string_view name = text.view();
  platform_of_cpu_tensors = name == "cuda"    ? Platform::kCuda
                            : name == "metal" ? Platform::kMetal
                                              : Platform::kCpu;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(batchops, m) { m.def("_route_cpu_tensors_to(str platform) -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, m) {
  m.impl("_route_cpu_tensors_to", TORCH_BOX(&route_cpu_tensors_to));
}

std::optional<Platform> find_platform(const torch::stable::Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  if (type == aoti_torch_device_type_cpu()) return platform_of_cpu_tensors.load();
  if (type == aoti_torch_device_type_cuda()) return Platform::kCuda;
  if (type == aoti_torch_device_type_mps()) return Platform::kMetal;
  return std::nullopt;
}

}  // namespace batchops
