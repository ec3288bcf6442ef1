#include "cpu/runtime.h"
#include "cpu/tokens/kernels.h"

namespace batchops::cpu {

void pad(std::span<const IdArray> sequences, const Padding& padding, int64_t* padded, bool* mask) {
  if (padding.width == 0) return;
  const int64_t grain = ceil_div(kTokensPerThread, padding.width);
  parallel_for(sequences.size(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      sequences[row].copy_to(padding.frame(row, sequences[row].length, padded, mask), {row});
    }
  });
}

// A thread takes the sequences that start in its share of the tokens.
void join(std::span<const IdArray> sequences, Ints starts, std::optional<int64_t> separator,
          int64_t* joined) {
  parallel_for(starts.back(), kTokensPerThread, [&](int64_t begin, int64_t end) {
    int64_t row = std::ranges::lower_bound(starts, begin) - starts.begin();
    for (; starts[row] < end; ++row) {
      sequences[row].copy_to(joined + starts[row], {row});
      if (separator) joined[starts[row + 1] - 1] = *separator;
    }
  });
}

}  // namespace batchops::cpu
