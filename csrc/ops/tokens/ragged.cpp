// The ops that pad and join CPU tensors of different lengths.
#include "abi/boxing.h"
#include "abi/tensors.h"
#include "cpu/tokens/kernels.h"

namespace batchops {
namespace {

IdArray id_array(const Tensor& sequence) {
  const Strided view = describe(sequence, "it");
  require(device_of(sequence) == Device{}, "it must be on the CPU");
  require(view.rank() == 1, "it must have one dim, but has shape ", view.sizes);
  const int32_t dtype = dtype_code(sequence);
  // torch.tensor([]) is a float tensor.
  const bool is_bytes = dtype == aoti_torch_dtype_bool() || view.sizes[0] == 0;
  return {view.data, view.sizes[0], view.step(0),
          is_bytes ? IntegerType::kUInt8 : integer_type(dtype, "it")};
}

struct Sequences {
  std::vector<IdArray> arrays;
  std::vector<int64_t> lengths;

  explicit Sequences(const std::vector<Tensor>& tensors) {
    arrays.reserve(tensors.size());
    lengths.reserve(tensors.size());
    for (const Tensor& tensor : tensors) {
      try {
        arrays.push_back(id_array(tensor));
      } catch (const std::invalid_argument& fault) {
        refuse(Sample{std::ssize(arrays)}, ": ", fault.what());
      }
      lengths.push_back(arrays.back().length);
    }
  }
};

std::tuple<Tensor, Tensor> pad_batch(std::vector<Tensor> tensors, int64_t value, bool left,
                                     int64_t multiple_of, std::optional<int64_t> max_length) {
  const Sequences sequences(tensors);
  const Padding padding = plan_padding(sequences.lengths, value, left, multiple_of, max_length);
  const int64_t shape[] = {std::ssize(tensors), padding.width};
  const Tensor padded = allocate(shape, aoti_torch_dtype_int64());
  const Tensor mask = allocate(shape, aoti_torch_dtype_bool());
  cpu::pad(sequences.arrays, padding, static_cast<int64_t*>(padded.data_ptr()),
           static_cast<bool*>(mask.data_ptr()));
  return {padded, mask};
}

Tensor join_sequences(std::vector<Tensor> tensors, std::optional<int64_t> separator) {
  const Sequences sequences(tensors);
  const std::vector<int64_t> starts = plan_joining(sequences.lengths, separator.has_value());
  Tensor joined = allocate({&starts.back(), 1}, aoti_torch_dtype_int64());
  cpu::join(sequences.arrays, starts, separator, static_cast<int64_t*>(joined.data_ptr()));
  return joined;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(batchops, m) {
  m.def(
      "pad_batch(Tensor[] sequences, SymInt value, bool left, SymInt multiple_of, "
      "SymInt? max_length) -> (Tensor, Tensor)");
  m.def("join_sequences(Tensor[] sequences, SymInt? separator) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, m) {
  m.impl("pad_batch", boxed<pad_batch>);
  m.impl("join_sequences", boxed<join_sequences>);
}

}  // namespace batchops
