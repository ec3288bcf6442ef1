// The ops that draw a permutation and apply it in one pass.
#include <set>

#include "cpu/permutations/kernels.h"
#include "ops/key.h"
#include "plan/weights.h"

namespace batchops {
namespace {

using Dims = std::vector<int64_t>;

Tensor shuffle(Tensor x, Tensor key, Dims dim, Dims per, std::optional<int64_t> k, bool inverse) {
  const Strided src = describe(x, "x");
  const Roles roles = plan_roles(src, dim, per);
  const Keys keys(key);
  const Stream stream = plan_stream(keys.view(), roles.batch, 0, inverse);
  const int64_t kept = k.value_or(roles.length);
  require_first_k(kept, roles.length);
  Tensor result = allocate(resized_shape(src, roles, kept), dtype_code(x));
  cpu::shuffle(plan_permute(describe(result, "result"), src, roles), stream);
  return result;
}

void shuffle_(Tensor x, Tensor key, Dims dim, Dims per, bool inverse) {
  const Strided view = describe(x, "x");
  require_writable(view);
  const Roles roles = plan_roles(view, dim, per);
  const Keys keys(key);
  const Stream stream = plan_stream(keys.view(), roles.batch, 0, inverse);
  announce_write(x, "x");
  cpu::shuffle(plan_permute(view, view, roles), stream);
}

void shuffle_weights_(std::vector<Tensor> weights, Tensor key, std::vector<std::string> names,
                      std::string conv, std::string linear, bool inverse) {
  require(names.size() == weights.size(), "names has ", names.size(), " items for ", weights.size(),
          " weights");
  require_modes(conv, linear);
  const Keys keys(key);
  const int64_t model_key = *plan_stream(keys.view(), {}, 0, inverse).keys;

  struct Job {
    PermutePlan plan;
    int64_t key;
  };
  std::vector<Job> jobs;
  std::set<std::tuple<char*, int64_t, int64_t>> memory_taken;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Strided weight = describe(weights[i], names[i]);
    require_writable(weight);
    // A tied weight is shuffled once, under its first name.
    if (!memory_taken.emplace(weight.data, span_bytes(weight), weights[i].numel()).second) continue;
    if (const std::optional<Roles> roles = plan_weight_roles(weight, conv, linear)) {
      jobs.push_back({plan_permute(weight, weight, *roles),
                      static_cast<int64_t>(named_key(model_key, hash_name(names[i])))});
    }
  }
  for (size_t i = 0; i < weights.size(); ++i) announce_write(weights[i], names[i]);
  // Undoing goes backwards, in case some of the tensors share memory.
  if (inverse) std::ranges::reverse(jobs);
  for (const Job& job : jobs)
    cpu::shuffle(job.plan, {&job.key, job.plan.groups.size(), 0, inverse});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(batchops, m) {
  m.def(
      "shuffle(Tensor x, Tensor key, int[] dim, int[] per, SymInt? k=None, bool inverse=False) "
      "-> Tensor");
  m.def("shuffle_(Tensor(a!) x, Tensor key, int[] dim, int[] per, bool inverse=False) -> ()");
  m.def(
      "shuffle_weights_(Tensor(a!)[] weights, Tensor key, str[] names, str conv, str linear, "
      "bool inverse=False) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(batchops, CompositeExplicitAutograd, m) {
  m.impl("shuffle", TORCH_BOX(&shuffle));
  m.impl("shuffle_", TORCH_BOX(&shuffle_));
  m.impl("shuffle_weights_", TORCH_BOX(&shuffle_weights_));
}

}  // namespace batchops
