// The ops that draw permutations as indices.
#include "cpu/permutations/kernels.h"
#include "ops/key.h"

namespace batchops {
namespace {

using Sizes = std::vector<int64_t>;

// Holds the checked arguments for as long as the kernel needs them.
class Draw {
 public:
  Draw(const Tensor& key, Ints batch, int64_t n, int64_t k, int32_t dtype,
       const std::optional<Tensor>& lengths, int64_t row_offset, bool sort, bool inverse)
      : keys_(key),
        plan_(plan_randperm(plan_stream(keys_.view(), batch, row_offset, inverse), batch, n, k,
                            integer_type(dtype, "dtype"), sort)) {
    if (!lengths) return;
    const Strided given = describe(*lengths, "lengths");
    integer_type(dtype_code(*lengths), "lengths");
    require(std::ranges::equal(given.sizes, batch), "lengths must have the batch's shape ", batch,
            ", but has ", given.sizes);
    lengths_ = copy_of(*lengths, aoti_torch_dtype_int64());
    plan_.lengths = static_cast<const int64_t*>(lengths_->data_ptr());
    cpu::check_lengths(plan_.lengths, plan_.rows, n);
  }

  void write(const Tensor& contiguous) {
    plan_.out = contiguous.data_ptr();
    cpu::randperm(plan_);
  }

 private:
  Keys keys_;
  RandpermPlan plan_;
  std::optional<Tensor> lengths_;
};

Tensor randperm_batched(Tensor key, Sizes batch, int64_t n, std::optional<int64_t> k,
                        std::optional<int32_t> dtype, std::optional<Tensor> lengths,
                        int64_t row_offset, bool sort, bool inverse) {
  const int32_t type = dtype.value_or(aoti_torch_dtype_int64());
  Draw draw(key, batch, n, k.value_or(n), type, lengths, row_offset, sort, inverse);
  batch.push_back(k.value_or(n));
  Tensor result = allocate(batch, type);
  draw.write(result);
  return result;
}

void randperm_batched_(Tensor out, Tensor key, int64_t n, std::optional<Tensor> lengths,
                       int64_t row_offset, bool sort) {
  const Strided target = describe(out, "out");
  require(target.rank() > 0, "out must have at least one dim");
  require_writable(target);
  Draw draw(key, target.sizes.first(target.rank() - 1), n, target.sizes.back(), dtype_code(out),
            lengths, row_offset, sort, /*inverse=*/false);
  const Tensor result = out.is_contiguous() ? out : allocate(target.sizes, dtype_code(out));
  announce_write(out, "out");
  draw.write(result);
  if (!out.is_contiguous()) TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(out.get(), result.get(), 0));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(batchops, m) {
  m.def(
      "randperm_batched(Tensor key, SymInt[] batch, SymInt n, SymInt? k=None, "
      "ScalarType? dtype=None, Tensor? lengths=None, SymInt row_offset=0, bool sort=False, "
      "bool inverse=False) -> Tensor");
  m.def(
      "randperm_batched_(Tensor(a!) out, Tensor key, SymInt n, Tensor? lengths=None, "
      "SymInt row_offset=0, bool sort=False) -> ()");
}

// Registered for every back end, so that describe() can say what is wrong with a tensor.
STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, m) {
  m.impl("randperm_batched", TORCH_BOX(&randperm_batched));
  m.impl("randperm_batched_", TORCH_BOX(&randperm_batched_));
}

}  // namespace batchops
