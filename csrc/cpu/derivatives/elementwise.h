// The instructions that treat every element of a slot alike, whatever its layout.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "plan/derivatives/plan.h"

namespace batchops::cpu {

// `length` counts elements and is a whole number of vectors. Null targets are skipped.
template <typename T>
void activate(const derivatives::Activation& activation, const T* source,
              std::array<T*, derivatives::kOrders> targets, int64_t length);

// `slots` holds the address of each slot.
template <typename T>
void sum_terms(std::span<const derivatives::Term> terms, T* const* slots, T* target,
               int64_t length);

}  // namespace batchops::cpu
