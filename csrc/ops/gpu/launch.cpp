#include "ops/gpu/launch.h"

#include <bit>

#include "abi/text.h"

namespace batchops::gpu {

void launch_with_words(const std::string& kernel, const std::vector<Tensor>& buffers, Ints params,
                       Grid grid) {
  namespace abi = torch::stable::detail;
  const int64_t count = params.size();
  const Tensor words = allocate({&count, 1}, aoti_torch_dtype_int64());
  std::ranges::copy(params, static_cast<int64_t*>(words.data_ptr()));
  StableIValue stack[] = {abi::from(kernel),       abi::from(buffers),
                          abi::from(words),        abi::from(grid.blocks),
                          abi::from(grid.threads), abi::from(grid.shared_bytes)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("batchops::_launch", "", stack, TORCH_ABI_VERSION));
  const Text failure(abi::to<StringHandle>(stack[0]));
  if (!failure.view().empty()) throw std::runtime_error(std::string(failure.view()));
}

Divisor divisor_of(int64_t value) {
  const int shift = std::bit_width(static_cast<uint64_t>(value - 1));
  const unsigned __int128 excess = (uint64_t{1} << shift) - value;
  return {value, static_cast<int64_t>((excess << 64) / value + 1), shift};
}

LoopRange LoopWriter::add(const Nest& nest) {
  const int64_t begin = used_;
  for (const Axis& axis : nest.innermost_first()) {
    require(used_ < std::ssize(loops_), "the tensors have more than ", loops_.size(),
            " dims that cannot be merged, which is the limit on a GPU");
    loops_[used_++] = {divisor_of(axis.size), axis.dst, axis.src};
  }
  return {begin, used_};
}

// Returns what went wrong, or "". An exception would lose its message in torch's C interface.
STABLE_TORCH_LIBRARY_FRAGMENT(batchops, m) {
  m.def(
      "_launch(str kernel, Tensor[] buffers, Tensor params, int blocks, int threads, "
      "int shared_bytes) -> str");
}

}  // namespace batchops::gpu
