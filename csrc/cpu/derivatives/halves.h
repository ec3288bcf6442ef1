// The two half types, which the kernels store but do not compute in.
#pragma once

#include <concepts>
#include <cstdint>

namespace batchops::cpu {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <typename Stored>
concept HalfType = std::same_as<Stored, Float16> || std::same_as<Stored, BFloat16>;

// Between an array of floats and one of a half type, in either direction.
template <typename From, typename To>
void convert(const From* from, To* to, int64_t count);

}  // namespace batchops::cpu
