#include "cpu/derivatives/half_vectors.h"

namespace batchops::cpu {

template <typename From, typename To>
void convert(const From* from, To* to, int64_t count) {
  constexpr int L = kLanes<float>;
  int64_t at = 0;
  for (; at + L <= count; at += L) store_first(to + at, load_first(from + at, L), L);
  if (const int rest = count % L; rest > 0) store_first(to + at, load_first(from + at, rest), rest);
}

template void convert(const Float16*, float*, int64_t);
template void convert(const BFloat16*, float*, int64_t);
template void convert(const float*, Float16*, int64_t);
template void convert(const float*, BFloat16*, int64_t);

}  // namespace batchops::cpu
