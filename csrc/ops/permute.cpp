// The ops that apply a stored permutation.
#include <map>

#include "abi/boxing.h"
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

Job plan_job(const Tensor& dst, const Tensor& src, const Roles& roles) {
  return {dst, src, plan_permute(describe(dst, "dst"), describe(src, "src"), roles)};
}

// A source that needs converting, or that partly overlaps its destination, is permuted into a
// temporary first. Returns one for each such pair. Those of one dtype take turns at one buffer.
std::vector<std::optional<Tensor>> allocate_temporaries(std::span<const Tensor> dst,
                                                        std::span<const Tensor> src) {
  std::vector<size_t> largest_first;
  for (size_t i = 0; i < dst.size(); ++i) {
    const Strided to = describe(dst[i], "dst"), from = describe(src[i], "src");
    if (dtype_code(src[i]) != dtype_code(dst[i]) ||
        (may_overlap(to, from) && !is_same_view(to, from))) {
      largest_first.push_back(i);
    }
  }
  std::ranges::sort(largest_first, std::greater{}, [&](size_t i) { return dst[i].numel(); });
  std::vector<std::optional<Tensor>> temporaries(dst.size());
  std::map<int32_t, Tensor> buffers;
  for (const size_t i : largest_first) {
    const int32_t dtype = dtype_code(src[i]);
    if (!buffers.contains(dtype))
      buffers.emplace(dtype, allocate(shape_of(dst[i]), dtype, device_of(dst[i])));
    temporaries[i] = contiguous_view_of(buffers.at(dtype), shape_of(dst[i]));
  }
  return temporaries;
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
  const Job job = plan_job(result, x, roles);
  cpu::WriteQueue writes;
  if (is_on_gpu(x)) {
    check_perm(perm, rows, job.plan.n, /*wait=*/false);
    gpu::queue_permute(writes, job, std::nullopt, perm, rows, inverse);
  } else {
    cpu::queue_permute(writes, job.plan, rows, inverse, /*check=*/true);
  }
  writes.run();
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

  const std::vector<std::optional<Tensor>> temporaries = allocate_temporaries(dst, src);
  std::vector<Job> jobs;
  for (size_t i = 0; i < pairs; ++i)
    jobs.push_back(plan_job(temporaries[i].value_or(dst[i]), src[i], roles[i]));
  const bool on_gpu = is_on_gpu(perm);
  const std::optional<Tensor> stage = on_gpu ? gpu::allocate_stage(jobs) : std::nullopt;
  cpu::WriteQueue writes;
  for (size_t i = 0; i < pairs; ++i) {
    on_gpu ? gpu::queue_permute(writes, jobs[i], stage, perm, rows, inverse)
           : cpu::queue_permute(writes, jobs[i].plan, rows, inverse, /*check=*/false);
    if (temporaries[i]) writes.add(0, [&, i](char*) { copy_into(dst[i], *temporaries[i]); });
  }
  writes.run([&] {
    for (const Tensor& tensor : dst) announce_write(tensor, "dst");
  });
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
  m.impl("apply_permutation", boxed<apply_permutation>);
  m.impl("invert_permutation", boxed<invert_permutation>);  // Python registers the GPUs'
  m.impl("permute_copy_", boxed<permute_copy_>);
}

}  // namespace batchops
