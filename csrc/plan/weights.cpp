#include "plan/weights.h"

#include <numeric>

namespace batchops {

void require_modes(std::string_view conv, std::string_view linear) {
  const auto suits_any_weight = [](std::string_view mode) {
    return mode == "unit" || mode == "tensor" || mode == "rows" || mode == "columns";
  };
  require(conv == "kernel" || suits_any_weight(conv),
          "conv must be 'kernel', 'unit', 'tensor', 'rows' or 'columns', but is '", conv, "'");
  require(suits_any_weight(linear),
          "linear must be 'unit', 'tensor', 'rows' or 'columns', but is '", linear, "'");
}

std::optional<Roles> plan_weight_roles(const Strided& weight, std::string_view conv,
                                       std::string_view linear) {
  const bool is_conv =
      weight.rank() > 2 && checked_product(weight.sizes.subspan(2), weight.name) > 1;
  const std::string_view mode = is_conv ? conv : linear;
  if (mode == "rows" || mode == "columns") {
    const int64_t dim = mode == "columns";
    require(dim < weight.rank(), weight.name, " has shape ", weight.sizes, ", and so no ", mode);
    return plan_roles(weight, {&dim, 1}, {});
  }
  const int64_t per_count = mode == "kernel" ? 2 : mode == "unit" ? 1 : 0;
  if (per_count >= weight.rank()) return std::nullopt;
  std::vector<int64_t> dims(weight.rank());
  std::iota(dims.begin(), dims.end(), 0);
  return plan_roles(weight, Ints(dims).subspan(per_count), Ints(dims).first(per_count));
}

uint64_t hash_name(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : name) hash = (hash ^ byte) * 0x100000001B3;
  return hash;
}

}  // namespace batchops
