// The ops that draw a permutation and apply it in one pass.
#include <forward_list>
#include <set>

#include "abi/boxing.h"
#include "abi/text.h"
#include "cpu/permutations/kernels.h"
#include "ops/gpu/permutations.h"
#include "ops/key.h"
#include "plan/weights.h"

namespace batchops {
namespace {

using Dims = std::vector<int64_t>;

// Runs all the jobs or none. `announce` is called just before the first write.
template <typename Announce>
void run(std::span<const Job> jobs, const Keys& keys, const Announce& announce) {
  cpu::WriteQueue writes;
  std::forward_list<int64_t> named_keys;
  if (is_on_gpu(keys.tensor())) {
    gpu::queue_shuffles(writes, jobs, keys.tensor());
  } else {
    for (const Job& job : jobs) {
      Stream stream = job.stream;
      if (job.name_hash)
        stream.keys = &named_keys.emplace_front(named_key(*stream.keys, *job.name_hash));
      cpu::queue_shuffle(writes, job.plan, stream);
    }
  }
  writes.run(announce);
}

Tensor shuffle(Tensor x, Tensor key, Dims dim, Dims per, std::optional<int64_t> k, bool inverse) {
  const Strided src = describe(x, "x");
  const Roles roles = plan_roles(src, dim, per);
  const Keys keys(key);
  keys.require_usable_with(x, src, /*written=*/false);
  const Stream stream = keys.stream(roles.batch, 0, inverse);
  const int64_t kept = k.value_or(roles.length);
  require_first_k(kept, roles.length);
  Tensor result = allocate_like(x, resized_shape(src, roles, kept));
  const Job job{result, x, plan_permute(describe(result, "result"), src, roles), stream};
  run({&job, 1}, keys, [] {});
  return result;
}

void shuffle_(Tensor x, Tensor key, Dims dim, Dims per, bool inverse) {
  const Strided view = describe(x, "x");
  require_writable(view);
  const Roles roles = plan_roles(view, dim, per);
  const Keys keys(key);
  keys.require_usable_with(x, view, /*written=*/true);
  const Job job{x, x, plan_permute(view, view, roles), keys.stream(roles.batch, 0, inverse)};
  run({&job, 1}, keys, [&] { announce_write(x, "x"); });
}

// `modes` overrides `conv` and `linear` for some weights. With `row_offsets`, each weight is a part
// of a larger one, and its permutations are numbered from there.
void shuffle_weights_(std::vector<Tensor> weights, Tensor key,
                      std::vector<StringHandle> name_handles, StringHandle conv_handle,
                      StringHandle linear_handle, bool inverse,
                      std::optional<std::vector<StringHandle>> mode_handles, Dims row_offsets) {
  const Text conv_text(conv_handle), linear_text(linear_handle);
  const std::string_view conv = conv_text.view(), linear = linear_text.view();
  const std::vector<Text> names(name_handles.begin(), name_handles.end());
  std::vector<Text> modes;
  if (mode_handles) modes = std::vector<Text>(mode_handles->begin(), mode_handles->end());
  const auto require_one_each = [&](size_t count, const char* argument) {
    require(count == weights.size(), argument, " has ", count, " items for ", weights.size(),
            " weights");
  };
  require_one_each(names.size(), "names");
  if (mode_handles) require_one_each(modes.size(), "modes");
  if (!row_offsets.empty()) require_one_each(row_offsets.size(), "row_offsets");
  require_modes(conv, linear);
  const Keys keys(key);
  require(key.dim() == 0, "key must be one integer");

  std::vector<Job> jobs;
  std::set<std::tuple<const char*, char*, int64_t, int64_t>> memory_taken;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Tensor& tensor = weights[i];
    const Strided weight = describe(tensor, names[i].view());
    require_writable(weight);
    keys.require_usable_with(tensor, weight, /*written=*/true);
    // A tied weight is shuffled once, under its first name.
    if (!memory_taken.emplace(weight.buffer, weight.data, span_bytes(weight), tensor.numel())
             .second)
      continue;
    std::string_view mode = modes.empty() ? "" : modes[i].view();
    if (mode.empty()) mode = default_mode(weight.sizes, conv, linear);
    const ModeDims dims = dims_of_mode(weight.name, weight.sizes, mode);
    if (dims.dim.empty()) continue;
    const Roles roles = plan_roles(weight, dims.dim, dims.per);
    jobs.push_back({tensor, tensor, plan_permute(weight, weight, roles),
                    keys.stream(roles.batch, row_offsets.empty() ? 0 : row_offsets[i], inverse),
                    hash_name(weight.name)});
  }
  // Undoing goes backwards, in case some of the tensors share memory.
  if (inverse) std::ranges::reverse(jobs);
  run(jobs, keys, [&] {
    for (size_t i = 0; i < weights.size(); ++i) announce_write(weights[i], names[i].view());
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(batchops, m) {
  m.def(
      "shuffle(Tensor x, Tensor key, int[] dim, int[] per, SymInt? k=None, bool inverse=False) "
      "-> Tensor");
  m.def("shuffle_(Tensor(a!) x, Tensor key, int[] dim, int[] per, bool inverse=False) -> ()");
  m.def(
      "shuffle_weights_(Tensor(a!)[] weights, Tensor key, str[] names, str conv, str linear, "
      "bool inverse=False, str[]? modes=None, int[] row_offsets=[]) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, m) {
  m.impl("shuffle", boxed<shuffle>);
  m.impl("shuffle_", boxed<shuffle_>);
  m.impl("shuffle_weights_", boxed<shuffle_weights_>);
}

}  // namespace batchops
