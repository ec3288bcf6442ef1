// What each mode of shuffle_weights_ permutes, and the key of each named tensor.
#pragma once

#include <optional>

#include "plan/permute.h"

namespace batchops {

// Nothing if the mode leaves this tensor as it is.
std::optional<Roles> plan_weight_roles(const Strided& weight, std::string_view conv,
                                       std::string_view linear);

// Refuses a mode that does not exist.
void require_modes(std::string_view conv, std::string_view linear);

// 64-bit FNV-1a, part of the stored format.
uint64_t hash_name(std::string_view name);

}  // namespace batchops
