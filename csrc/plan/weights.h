// What each mode of shuffle_weights_ permutes, and the key of each named tensor. Both are part of
// the stored format.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "plan/require.h"

namespace batchops {

constexpr std::string_view kModesOfAnyWeight =
    "'unit', 'transposed_unit', 'tensor', 'rows' or 'columns'";

inline bool suits_any_weight(std::string_view mode) {
  return mode == "unit" || mode == "transposed_unit" || mode == "tensor" || mode == "rows" ||
         mode == "columns";
}

// Refuses a mode that does not exist.
inline void require_modes(std::string_view conv, std::string_view linear) {
  require(conv == "kernel" || suits_any_weight(conv), "conv must be 'kernel', ", kModesOfAnyWeight,
          ", but is '", conv, "'");
  require(suits_any_weight(linear), "linear must be ", kModesOfAnyWeight, ", but is '", linear,
          "'");
}

inline bool has_kernels(Ints shape) {
  if (shape.size() <= 2) return false;
  const Ints kernel = shape.subspan(2);
  return std::ranges::min(kernel) > 0 && std::ranges::max(kernel) > 1;
}

inline std::string_view default_mode(Ints shape, std::string_view conv, std::string_view linear) {
  return has_kernels(shape) ? conv : linear;
}

// The `dim` and `per` of a shuffle. `dim` is empty if each unit is a single entry.
struct ModeDims {
  std::vector<int64_t> dim, per;
};

inline ModeDims dims_of_mode(std::string_view name, Ints shape, std::string_view mode) {
  const int64_t rank = shape.size();
  const auto require_some = [&](bool has_them, std::string_view parts) {
    require(has_them, name, " has shape ", shape, ", and so no ", parts, " for mode '", mode, "'");
  };
  if (mode == "rows" || mode == "columns") {
    const int64_t dim = mode == "columns";
    require_some(dim < rank, mode);
    return {{dim}, {}};
  }
  ModeDims dims;
  if (mode == "kernel") {
    require_some(has_kernels(shape), "kernels");
    dims.per = {0, 1};
  } else if (mode == "transposed_unit") {
    require_some(rank > 1, "columns");
    dims.per = {1};
  } else if (mode == "unit") {
    dims.per = {0};
  } else {
    require(mode == "tensor", "the mode of ", name, " must be 'kernel', ", kModesOfAnyWeight,
            ", but is '", mode, "'");
  }
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (std::ranges::count(dims.per, dim) == 0) dims.dim.push_back(dim);
  }
  return dims;
}

// 64-bit FNV-1a.
inline uint64_t hash_name(std::string_view name) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : name) hash = (hash ^ byte) * 0x100000001B3;
  return hash;
}

}  // namespace batchops
