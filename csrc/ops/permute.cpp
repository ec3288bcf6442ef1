// The ops that apply a stored permutation.
#include "cpu/permutations/kernels.h"
#include "ops/gpu/permutations.h"

namespace batchops {
namespace {

using Dims = std::vector<int64_t>;

IndexRows index_rows(const Tensor& perm) {
  return plan_index_rows(describe(perm, "perm"), integer_type(dtype_code(perm), "perm"));
}

// Unless `wait`, a fault on CUDA is reported later, by the device.
void check_perm(const Tensor& perm, const IndexRows& rows, int64_t n, bool wait) {
  if (!is_on_gpu(perm)) return cpu::check_permutations(rows, n);
  if (gpu::check_permutations(perm, rows, n, wait || platform_of(perm) == Platform::kMetal)) return;
  const Tensor on_cpu = copy_to_cpu(perm);
  cpu::check_permutations(index_rows(on_cpu), n);  // to name the fault
}

// torch says which conversions it has only by failing, so one element is tried.
void require_convertible(const Tensor& src, const Tensor& dst) {
  if (dtype_code(src) == dtype_code(dst)) return;
  copy_into(allocate({}, dtype_code(dst)), allocate({}, dtype_code(src)));
}

// With `check`, a bad `perm` may be found after `dst` has been partly written.
void permute(const Tensor& dst, const Tensor& src, const Roles& roles, const Tensor& perm,
             const IndexRows& rows, bool inverse, bool check = false) {
  PermutePlan plan = plan_permute(describe(dst, "dst"), describe(src, "src"), roles);
  if (!is_on_gpu(dst)) return cpu::permute(plan, rows, inverse, check);
  if (check) check_perm(perm, rows, plan.n, /*wait=*/false);
  gpu::permute({dst, src, std::move(plan)}, perm, rows, inverse);
}

// With `inverse`, the result has `n` entries, and is zero where `perm` puts nothing.
Tensor apply_permutation(Tensor x, Tensor perm, Dims dim, Dims per, bool inverse,
                         std::optional<int64_t> n) {
  const Strided src = describe(x, "x");
  const Roles roles = plan_roles(src, dim, per);
  const IndexRows rows = index_rows(perm);
  require_perm_fits(describe(perm, "perm"), src, roles, /*whole=*/inverse);
  require(inverse || !n, "n is only for inverse=True");
  const int64_t range = n.value_or(roles.length);
  require(range >= roles.length, "n must be at least the ", roles.length, " entries of x, but is ",
          range);
  require(range == roles.length || dim.size() == 1, "dim must be a single dim to go from ",
          roles.length, " entries to ", range);
  require_same_device(x, "x", perm, "perm");
  const std::vector<int64_t> shape = resized_shape(src, roles, inverse ? range : rows.count);
  Tensor result = allocate_like(x, shape);
  if (inverse && rows.count < range) set_to_zero(result);
  permute(result, x, roles, perm, rows, inverse, /*check=*/true);
  return result;
}

Tensor invert_permutation(Tensor perm) {
  const IndexRows rows = index_rows(perm);
  Tensor result = allocate(shape_of(perm), dtype_code(perm));
  cpu::invert(rows, result.data_ptr());
  return result;
}

// `dim` and `per` hold the dims of every pair, one pair after another.
void permute_copy_(std::vector<Tensor> dst, std::vector<Tensor> src, Tensor perm, Dims dim,
                   Dims per, Dims dim_counts, bool inverse, bool check) {
  const size_t pairs = dst.size();
  require(src.size() == pairs, "dst has ", pairs, " tensors, but src has ", src.size());
  IndexRows rows = index_rows(perm);
  const Strided indices = describe(perm, "perm");
  const std::vector<Ints> dims = split_dims(dim, dim_counts, pairs, "dim");
  const std::vector<Ints> pers = split_dims(per, {}, pairs, "per");

  std::vector<Roles> roles;
  int64_t shortest = INT64_MAX;
  bool overwrites_perm = false;
  for (size_t i = 0; i < pairs; ++i) {
    const std::string at = pairs == 1 ? "" : "[" + std::to_string(i) + "]";
    const std::string dst_name = "dst" + at, src_name = "src" + at;
    const Strided to = describe(dst[i], dst_name), from = describe(src[i], src_name);
    require_writable(to);
    require_same_device(dst[i], dst_name, src[i], src_name);
    require_same_device(dst[i], dst_name, perm, "perm");
    roles.push_back(plan_roles(from, dims[i], pers[i]));
    require_perm_fits(indices, from, roles[i], /*whole=*/inverse);
    const std::vector<int64_t> shape = resized_shape(from, roles[i], rows.count);
    require(std::ranges::equal(to.sizes, shape), dst_name, " must have shape ", Ints(shape),
            ", but has ", to.sizes);
    require_convertible(src[i], dst[i]);
    shortest = std::min(shortest, roles[i].length);
    overwrites_perm |= may_overlap(to, indices);
  }
  if (check && pairs > 0) check_perm(perm, rows, shortest, /*wait=*/true);
  if (overwrites_perm) {
    perm = copy_of(perm, dtype_code(perm));
    rows = index_rows(perm);
  }

  for (const Tensor& tensor : dst) announce_write(tensor, "dst");
  for (size_t i = 0; i < pairs; ++i) {
    const Strided to = describe(dst[i], "dst"), given = describe(src[i], "src");
    if (dtype_code(src[i]) == dtype_code(dst[i]) &&
        (is_same_view(to, given) || !may_overlap(to, given))) {
      permute(dst[i], src[i], roles[i], perm, rows, inverse);
    } else {
      const Tensor permuted = allocate(to.sizes, dtype_code(src[i]), device_of(dst[i]));
      permute(permuted, src[i], roles[i], perm, rows, inverse);
      copy_into(dst[i], permuted);
    }
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(batchops, m) {
  m.def(
      "apply_permutation(Tensor x, Tensor perm, int[] dim, int[] per, bool inverse=False, "
      "SymInt? n=None) -> Tensor");
  m.def("invert_permutation(Tensor perm) -> Tensor");
  m.def(
      "permute_copy_(Tensor(a!)[] dst, Tensor[] src, Tensor perm, int[] dim, int[] per, "
      "int[] dim_counts=[], bool inverse=False, bool check=True) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, m) {
  m.impl("apply_permutation", TORCH_BOX(&apply_permutation));
  m.impl("invert_permutation", TORCH_BOX(&invert_permutation));  // Python registers the GPUs'
  m.impl("permute_copy_", TORCH_BOX(&permute_copy_));
}

}  // namespace batchops
