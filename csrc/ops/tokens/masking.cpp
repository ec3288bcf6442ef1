// The op that masks tokens for a masked language model.
#include "ops/gpu/masking.h"
#include "abi/boxing.h"

#include <array>

#include "cpu/tokens/kernels.h"
#include "ops/key.h"

namespace batchops {
namespace {

int64_t* integers(const Tensor& tensor) { return static_cast<int64_t*>(tensor.data_ptr()); }

Tensor checked_ids(const Tensor& ids, const Strided& view, const Keys& keys) {
  const IntegerType type = integer_type(dtype_code(ids), view.name);
  keys.require_usable_with(ids, view, /*written=*/false);
  const Tensor widened = contiguous_as(ids, aoti_torch_dtype_int64());
  if (type == IntegerType::kUInt64 && !is_on_gpu(ids)) {  // on a GPU, looking would wait for it
    const int64_t width = view.rank() > 0 ? view.sizes[view.rank() - 1] : 1;
    for (int64_t first = 0; first < widened.numel(); first += width)
      require_no_wrapping(Ints(integers(widened) + first, width), {first / width, view.name});
  }
  return widened;
}

Tensor checked_mask(const Tensor& mask, Ints shape, const Keys& keys) {
  const Strided view = describe(mask, "protected");
  require(dtype_code(mask) == aoti_torch_dtype_bool(), "protected_mask must be a bool tensor");
  require(std::ranges::equal(view.sizes, shape), "protected must have the shape of input_ids, ",
          shape, ", but has ", view.sizes);
  keys.require_usable_with(mask, view, /*written=*/false);
  return contiguous_as(mask, aoti_torch_dtype_bool());
}

std::tuple<Tensor, Tensor> mask_tokens(Tensor input_ids, Tensor key, int64_t mask_id,
                                       int64_t vocab_size, double probability,
                                       std::optional<Tensor> protected_mask,
                                       std::optional<Tensor> protected_ids) {
  const Strided view = describe(input_ids, "input_ids");
  const Keys keys(key);
  const Stream stream = keys.stream(view.sizes, /*row_offset=*/0, /*inverse=*/false);
  const MaskingPlan plan =
      plan_masking(key.numel(), stream.rows_per_key, mask_id, vocab_size, probability);
  const Tensor ids = checked_ids(input_ids, view, keys);
  if (protected_mask) protected_mask = checked_mask(*protected_mask, view.sizes, keys);
  if (protected_ids) {
    protected_ids = checked_ids(*protected_ids, describe(*protected_ids, "protected"), keys);
  }
  const Tensor inputs = allocate(view.sizes, aoti_torch_dtype_int64(), device_of(ids));
  const Tensor labels = allocate(view.sizes, aoti_torch_dtype_int64(), device_of(ids));
  prefer_huge_pages(std::array{inputs, labels});
  if (is_on_gpu(ids)) {
    gpu::mask_tokens(plan, inputs, labels, ids, keys.tensor(), protected_mask, protected_ids);
  } else {
    cpu::mask_tokens(
        plan, {stream.keys, integers(ids),
               protected_mask ? static_cast<const bool*>(protected_mask->data_ptr()) : nullptr,
               protected_ids ? Ints(integers(*protected_ids), protected_ids->numel()) : Ints(),
               integers(inputs), integers(labels)});
  }
  return {inputs, labels};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(batchops, m) {
  m.def(
      "mask_tokens(Tensor input_ids, Tensor key, SymInt mask_id, SymInt vocab_size, "
      "float probability, Tensor? protected_mask=None, Tensor? protected_ids=None) "
      "-> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, m) {
  m.impl("mask_tokens", boxed<mask_tokens>);
}

}  // namespace batchops
