#include "cpu/permutations/short_lines.h"

#include "cpu/permutations/mask_lanes.h"
#include "cpu/permutations/scan.h"

namespace batchops::cpu {

#if defined(__AVX2__)
namespace {

// Vectors of `Count` words.
template <int Count>
struct Lanes;

template <>
struct Lanes<8> {
  using Words = __m256;
  using Picks = __m256i;
  static constexpr int kMostVectors = 4, kPickedAtOnce = 1;

  static Picks first(int64_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }

  static BATCHOPS_INLINE Words read(const char* from, Picks lanes) {
    return _mm256_maskload_ps(reinterpret_cast<const float*>(from), lanes);
  }

  static BATCHOPS_INLINE Picks low_halves(const uint64_t* indices) {
    const Words halves = _mm256_shuffle_ps(load<Words>(indices), load<Words>(indices + 4), 0x88);
    return _mm256_permute4x64_epi64(Picks(halves), 0b11'01'10'00);
  }

  static BATCHOPS_INLINE Words permute(Words words, Words, Picks picks) {
    return _mm256_permutevar8x32_ps(words, picks);
  }

  template <uint32_t Bit>
  static BATCHOPS_INLINE Words choose(Picks picks, Words if_clear, Words if_set) {
    return _mm256_blendv_ps(if_clear, if_set, Words(_mm256_slli_epi32(picks, __builtin_clz(Bit))));
  }
};

#if defined(__AVX512F__)
template <>
struct Lanes<16> {
  using Words = __m512;
  using Picks = __m512i;
  static constexpr int kMostVectors = 16, kPickedAtOnce = 2;

  static __mmask16 first(int64_t count) { return _bzhi_u32(0xFFFF, count); }

  static BATCHOPS_INLINE Words read(const char* from, __mmask16 lanes) {
    return _mm512_maskz_loadu_ps(lanes, from);
  }

  static BATCHOPS_INLINE Picks low_halves(const uint64_t* indices) {
    return Picks(pick_lanes<[](int lane) { return 2 * lane; }>(load<Vec<uint32_t>>(indices),
                                                               load<Vec<uint32_t>>(indices + 8)));
  }

  static BATCHOPS_INLINE Words permute(Words low, Words high, Picks picks) {
    return _mm512_permutex2var_ps(low, picks, high);
  }

  template <uint32_t Bit>
  static BATCHOPS_INLINE Words choose(Picks picks, Words if_clear, Words if_set) {
    return _mm512_mask_blend_ps(_mm512_test_epi32_mask(picks, _mm512_set1_epi32(Bit)), if_clear,
                                if_set);
  }
};
#endif

// Each word is picked from all of the vectors, and the high bits of its index choose among those.
template <int Count, int Vectors, typename L = Lanes<Count>>
BATCHOPS_INLINE typename L::Words pick(const typename L::Words* words, typename L::Picks picks) {
  if constexpr (Vectors <= L::kPickedAtOnce) {
    return L::permute(words[0], words[Vectors - 1], picks);
  } else {
    constexpr int kHalf = std::bit_ceil(unsigned{Vectors}) / 2;
    return L::template choose<kHalf * Count>(picks, pick<Count, kHalf>(words, picks),
                                             pick<Count, Vectors - kHalf>(words + kHalf, picks));
  }
}

// Returns false if `Check` finds a row that is not a permutation.
template <int Count, int Vectors, bool Check, typename Index>
bool gather_lines(char* dst, const char* src, Axis lines, SpacedRows<Index> rows, int64_t n) {
  using L = Lanes<Count>;
  const auto in_last = L::first(n - (Vectors - 1) * Count);
  masks::RowChecker<ceil_div(Vectors * Count, 64)> checker(n);
  const Index* row = rows.data;
  for (int64_t line = 0; line < lines.size; ++line) {
    typename L::Words words[Vectors];
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) {
      const char* const from = src + 4 * v * Count;
      words[v] = v + 1 < Vectors ? load<typename L::Words>(from) : L::read(from, in_last);
    }
    const auto gather = [&](int64_t i) __attribute__((always_inline)) {
      if constexpr (sizeof(Index) == 4) {
        store(dst + 4 * i, pick<Count, Vectors>(words, load<typename L::Picks>(row + i)));
      } else {
        store(dst + 4 * i, pick<Count, Vectors>(words, L::low_halves(row + i)));
      }
    };
#pragma GCC unroll 3
    for (int v = 0; v + 1 < Vectors; ++v) gather(v * Count);
    gather(n - Count);  // which overlaps the vector before it
    if (Check) checker.add(row);
    dst += lines.dst, src += lines.src, row += rows.row_step;
  }
  return checker.all_were_permutations();
}

template <int Count, int Vectors, bool Check, typename Index>
auto kernel_for(int64_t n) {
  if constexpr (Vectors < Lanes<Count>::kMostVectors) {
    if (n > Vectors * Count) return kernel_for<Count, Vectors + 1, Check, Index>(n);
  }
  return &gather_lines<Count, Vectors, Check, Index>;
}

template <bool Check, typename Index>
void gather(const WordLines& work, const IndexRows& perm) {
  // The narrow vectors serve lines that would not fill a wide one.
  const auto kernel = work.n < kLanes<float> ? kernel_for<8, 1, Check, Index>(work.n)
                                             : kernel_for<kLanes<float>, 1, Check, Index>(work.n);
  const Axis lines = work.lines;
  parallel_for(lines.size, ceil_div(16384, work.n), [&](int64_t begin, int64_t end) {
    const auto gather_run = [&](int64_t done, Offsets start, Axis run) {
      const int64_t line = begin + done, row = work.first_row + line;
      if (!kernel(work.dst + line * lines.dst, work.src + line * lines.src,
                  {run.size, lines.dst, lines.src},
                  rows_of_run<Index>(perm, start, run, Known<1>{}), work.n)) {
        refuse_rows(perm, row, row + run.size, work.n);
      }
    };
    perm.starts.for_each_run(work.first_row + begin, end - begin, gather_run);
  });
}

}  // namespace

LineKernel short_line_kernel(const IndexRows& perm, int64_t n, bool check) {
  LineKernel kernel = nullptr;
  if (8 <= n && n <= Lanes<kLanes<float>>::kMostVectors * kLanes<float>) {
    visit_scanned_type(perm, n, [&]<typename Index>(Index) {
      kernel = check ? gather<true, Index> : gather<false, Index>;
    });
  }
  return kernel;
}

#else

LineKernel short_line_kernel(const IndexRows&, int64_t, bool) { return nullptr; }

#endif

}  // namespace batchops::cpu
