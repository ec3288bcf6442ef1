// The ops that draw permutations as indices.
#include "abi/boxing.h"
#include "cpu/permutations/kernels.h"
#include "ops/gpu/permutations.h"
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
        plan_(plan_randperm(keys_.stream(batch, row_offset, inverse), batch, n, k,
                            integer_type(dtype, "dtype"), sort)) {
    if (!lengths) return;
    const Strided given = describe(*lengths, "lengths");
    integer_type(dtype_code(*lengths), "lengths");
    require(std::ranges::equal(given.sizes, batch), "lengths must have the batch's shape ", batch,
            ", but has ", given.sizes);
    keys_.require_usable_with(*lengths, given, /*written=*/false);
    lengths_ = contiguous_as(*lengths, aoti_torch_dtype_int64());
    // A CUDA kernel checks them as it runs, so that nothing waits for it.
    if (platform_of(key) == Platform::kCuda) return;
    const Tensor on_cpu = is_on_gpu(key) ? copy_to_cpu(*lengths_) : *lengths_;
    cpu::check_lengths(static_cast<const int64_t*>(on_cpu.data_ptr()), plan_.rows, n);
  }

  void prepare_to_overwrite(const Tensor& out, const Strided& view) {
    keys_.require_usable_with(out, view, /*written=*/true);
    if (lengths_ && may_overlap(view, describe(*lengths_, "lengths"))) {
      lengths_ = copy_of(*lengths_, dtype_code(*lengths_));
    }
  }

  void write(const Tensor& contiguous) {
    if (is_on_gpu(contiguous)) return gpu::randperm(plan_, keys_.tensor(), lengths_, contiguous);
    if (lengths_) plan_.lengths = static_cast<const int64_t*>(lengths_->data_ptr());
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
  Tensor result = allocate(batch, type, device_of(key));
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
  draw.prepare_to_overwrite(out, target);
  const Tensor result =
      out.is_contiguous() ? out : allocate(target.sizes, dtype_code(out), device_of(out));
  announce_write(out, "out");
  draw.write(result);
  if (!out.is_contiguous()) copy_into(out, result);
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
  m.impl("randperm_batched", boxed<randperm_batched>);
  m.impl("randperm_batched_", boxed<randperm_batched_>);
}

}  // namespace batchops
