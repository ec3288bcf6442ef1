// Converts arrays between float and the two half types, rounding to nearest even as torch does.
#pragma once

#include <cstdint>

namespace batchops::cpu {

enum class HalfType { kFloat16, kBFloat16 };

void widen(HalfType type, const void* from, float* to, int64_t count);
void narrow(HalfType type, const float* from, void* to, int64_t count);

}  // namespace batchops::cpu
