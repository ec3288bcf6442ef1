#include "plan/permute.h"

namespace batchops {
namespace {

bool contains(const std::vector<int64_t>& dims, int64_t dim) {
  return std::ranges::count(dims, dim) > 0;
}

std::vector<int64_t> wrap_dims(const Strided& tensor, Ints dims, const char* argument) {
  const int64_t rank = tensor.rank();
  std::vector<int64_t> wrapped;
  wrapped.reserve(dims.size());
  for (const int64_t dim : dims) {
    require(-rank <= dim && dim < rank, argument, " ", dim, " is out of range for ", tensor.name,
            " of shape ", tensor.sizes);
    require(!contains(wrapped, (dim + rank) % rank), argument, " ", dims, " names a dim twice");
    wrapped.push_back((dim + rank) % rank);
  }
  return wrapped;
}

int64_t length_along(const Strided& tensor, const std::vector<int64_t>& dims) {
  int64_t length = 1;
  for (const int64_t dim : dims) length *= tensor.sizes[dim];
  return length;
}

// Plans for a `dst` with the dims of `src`, and then stops at the entries that it really has.
PermutePlan plan_merging(const Strided& dst, const Strided& src, const Roles& roles) {
  const int64_t merged = std::ranges::min(roles.dim);
  std::vector<int64_t> strides(src.rank());
  for (int64_t dim = 0, own = 0; dim < src.rank(); ++dim) {
    if (dim == merged || !contains(roles.dim, dim)) strides[dim] = dst.strides[own++];
  }
  int64_t stride = dst.strides[merged];
  for (auto dim = roles.dim.rbegin(); dim != roles.dim.rend(); stride *= src.sizes[*dim++])
    strides[*dim] = stride;
  Strided whole = dst;
  whole.sizes = src.sizes;
  whole.strides = strides;
  PermutePlan plan = plan_permute(whole, src, roles);
  plan.k = dst.sizes[merged];
  plan.is_empty |= plan.k == 0;
  return plan;
}

}  // namespace

Roles plan_roles(const Strided& tensor, Ints dim, Ints per) {
  require(!dim.empty(), "dim must name at least one dim");
  Roles roles{wrap_dims(tensor, dim, "dim"), wrap_dims(tensor, per, "per"), {}, 0};
  for (const int64_t each : roles.per) {
    require(!contains(roles.dim, each), "dim ", dim, " and per ", per, " must not share a dim");
    roles.batch.push_back(tensor.sizes[each]);
  }
  roles.length = length_along(tensor, roles.dim);
  return roles;
}

std::vector<Ints> split_dims(Ints dims, Ints counts, size_t tensors, const char* argument) {
  require(counts.empty() || counts.size() == tensors, argument, "_counts has ", counts.size(),
          " items for ", tensors, " tensors");
  std::vector<Ints> lists;
  Ints rest = dims;
  for (size_t i = 0; i < tensors; ++i) {
    const size_t count = counts.empty() ? dims.size() / tensors : counts[i];
    if (count > rest.size()) break;
    lists.push_back(rest.first(count));
    rest = rest.subspan(count);
  }
  require(lists.size() == tensors && rest.empty(), argument, " ", dims, " does not divide among ",
          tensors, " tensors");
  return lists;
}

std::vector<int64_t> resized_shape(const Strided& tensor, const Roles& roles, int64_t length) {
  std::vector<int64_t> shape(tensor.sizes.begin(), tensor.sizes.end());
  if (length == roles.length) return shape;
  const int64_t first = std::ranges::min(roles.dim);
  shape[first] = length;
  for (int64_t dim = tensor.rank() - 1; dim > first; --dim) {
    if (contains(roles.dim, dim)) shape.erase(shape.begin() + dim);
  }
  return shape;
}

PermutePlan plan_permute(const Strided& dst, const Strided& src, const Roles& roles) {
  if (dst.rank() < src.rank()) return plan_merging(dst, src, roles);
  const auto axis_of = [&](int64_t dim) {
    return Axis{std::min(dst.sizes[dim], src.sizes[dim]), dst.step(dim), src.step(dim)};
  };
  const int64_t dst_length = length_along(dst, roles.dim),
                src_length = length_along(src, roles.dim);
  PermutePlan plan{};
  plan.dst = dst.data;
  plan.src = src.data;
  plan.n = std::max(dst_length, src_length);
  plan.k = std::min(dst_length, src_length);
  plan.in_place = is_same_view(dst, src);
  plan.is_empty = plan.k == 0 || std::ranges::count(dst.sizes, 0) > 0;
  if (plan.is_empty) return plan;

  for (const int64_t dim : roles.per) plan.groups.append(axis_of(dim));
  for (const int64_t dim : roles.dim) {
    // At full length, so that the steps survive even if only one entry is moved.
    plan.entries.append({std::max(dst.sizes[dim], src.sizes[dim]), dst.step(dim), src.step(dim)});
  }

  // The other dims may be walked in any order, so they are walked in memory order.
  std::vector<Axis> others;
  for (int64_t dim = 0; dim < dst.rank(); ++dim) {
    if (!contains(roles.dim, dim) && !contains(roles.per, dim)) others.push_back(axis_of(dim));
  }
  std::ranges::sort(others, std::greater{}, &Axis::dst);
  for (const Axis axis : others) plan.repeats.append(axis);

  plan.cell = {dst.element_bytes, {1, 0, 0}};
  if (plan.repeats.innermost().is_packed(dst.element_bytes)) {
    plan.cell.piece_bytes *= plan.repeats.take_innermost().size;
  }
  const Axis repeat = plan.repeats.innermost(), entry = plan.entries.innermost();
  if (repeat.dst < entry.dst && repeat.src < entry.src) {
    plan.cell.pieces = plan.repeats.take_innermost();
  }
  return plan;
}

IndexRows plan_index_rows(const Strided& perm, IntegerType type) {
  require(perm.rank() > 0, "perm must have at least one dim");
  IndexRows rows{perm.data,
                 type,
                 checked_product(perm.sizes.first(perm.rank() - 1), "perm"),
                 perm.sizes.back(),
                 {},
                 {},
                 perm.step(perm.rank() - 1)};
  for (int64_t dim = 0; dim + 1 < perm.rank(); ++dim)
    rows.starts.append({perm.sizes[dim], 0, perm.step(dim)});
  rows.entries = rows.starts;
  rows.entries.append({rows.count, 0, rows.step});
  return rows;
}

void require_perm_fits(const Strided& perm, const Strided& tensor, const Roles& roles, bool whole) {
  require(std::ranges::equal(perm.sizes.first(perm.rank() - 1), roles.batch), "perm has shape ",
          perm.sizes, ", but its leading sizes must be ", Ints(roles.batch), ", those of ",
          tensor.name, " ", tensor.sizes, " at per ", Ints(roles.per));
  const int64_t count = perm.sizes.back();
  require(whole ? count == roles.length : count <= roles.length, "perm has rows of ", count,
          " indices, but ", tensor.name, " ", tensor.sizes, " has ", roles.length,
          " entries along dim ", Ints(roles.dim));
}

}  // namespace batchops
