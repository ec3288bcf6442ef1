#include "cpu/permutations/registers.h"

#include "cpu/permutations/cells.h"

namespace batchops::cpu {

#if defined(__AVX512F__)
namespace {

// How words of one size are held in lanes. Bytes are widened, since permuting them needs VBMI.
template <typename Word>
struct Lanes {
  static constexpr int kBytes = sizeof(Word), kCount = 64 / std::max(kBytes, 2);
  using Lane = std::conditional_t<kBytes == 1, uint16_t, Word>;
  using Vector = Vec<Lane>;

  static uint32_t first(int64_t count) {
    return _bzhi_u32(UINT32_MAX, std::clamp<int64_t>(count, 0, kCount));
  }

  static BATCHOPS_INLINE Vector read(const char* from, uint32_t mask) {
    if constexpr (kBytes == 1)
      return Vector(_mm512_cvtepu8_epi16(_mm256_maskz_loadu_epi8(mask, from)));
    if constexpr (kBytes == 2) return Vector(_mm512_maskz_loadu_epi16(mask, from));
    if constexpr (kBytes == 4) return Vector(_mm512_maskz_loadu_epi32(mask, from));
    if constexpr (kBytes == 8) return Vector(_mm512_maskz_loadu_epi64(mask, from));
  }

  static BATCHOPS_INLINE void write(char* to, uint32_t mask, Vector words) {
    if constexpr (kBytes == 1)
      _mm256_mask_storeu_epi8(to, mask, __m256i(__builtin_convertvector(words, Vec<Word, 32>)));
    if constexpr (kBytes == 2) _mm512_mask_storeu_epi16(to, mask, __m512i(words));
    if constexpr (kBytes == 4) _mm512_mask_storeu_epi32(to, mask, __m512i(words));
    if constexpr (kBytes == 8) _mm512_mask_storeu_epi64(to, mask, __m512i(words));
  }

  static BATCHOPS_INLINE Vector picks(const uint32_t* indices) {
    if constexpr (kBytes <= 2) {
      return pick_lanes<low_half>(load<Vector>(indices), load<Vector>(indices + 16));
    } else if constexpr (kBytes == 4) {
      return load<Vector>(indices);
    } else {
      return Vector(_mm512_maskz_cvtepu32_epi64(0xFF, load<__m256i>(indices)));
    }
  }

  static BATCHOPS_INLINE Vector permute(Vector low, Vector high, Vector picks) {
    const auto a = __m512i(low), b = __m512i(high), i = __m512i(picks);
    if constexpr (kBytes <= 2) return Vector(_mm512_permutex2var_epi16(a, i, b));
    if constexpr (kBytes == 4) return Vector(_mm512_permutex2var_epi32(a, i, b));
    if constexpr (kBytes == 8) return Vector(_mm512_permutex2var_epi64(a, i, b));
  }

  static constexpr int low_half(int lane) { return 2 * lane; }
};

// Each vector of the result is picked from every pair of registers, and the right ones blended.
template <typename Word, int Vectors>
void gather_line_by_line(const Tile tile, const TileIndices<uint32_t> indices, int64_t first_line) {
  using L = Lanes<Word>;
  constexpr int kStep = L::kCount * L::kBytes, kWholeVectors = std::max(Vectors - 2, 0);
  const int64_t last = (tile.entries.size - 1) / L::kCount * L::kCount;
  const uint32_t last_mask = L::first(tile.entries.size - last);
  const int64_t last_vector = (indices.n - 1) / L::kCount;
  // A read that is wholly masked off is slow, so spare registers read the last vector again.
  int64_t starts[Vectors];
  uint32_t masks[Vectors];
  for (int64_t v = 0; v < Vectors; ++v) {
    starts[v] = std::min(v, last_vector) * kStep;
    masks[v] = L::first(indices.n - std::min(v, last_vector) * L::kCount);
  }
  for (int64_t line = first_line; line < tile.lines.size; ++line) {
    typename L::Vector words[Vectors];
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) {
      const char* const from = tile.src + line * tile.lines.src;
      words[v] = v < kWholeVectors ? L::read(from + v * kStep, UINT32_MAX)
                                   : L::read(from + starts[v], masks[v]);
    }
    const auto pick = [&](int64_t i, uint32_t mask) __attribute__((always_inline)) {
      const auto picks = L::picks(indices.data + line * indices.line_step + i);
      auto picked = L::permute(words[0], words[Vectors > 1], picks);
#pragma GCC unroll 8
      for (int pair = 1; pair < Vectors / 2; ++pair) {
        const auto candidates = L::permute(words[2 * pair], words[2 * pair + 1], picks);
        picked = picks >= typename L::Lane(2 * pair * L::kCount) ? candidates : picked;
      }
      L::write(tile.dst + line * tile.lines.dst + i * L::kBytes, mask, picked);
    };
    for (int64_t i = 0; i < last; i += L::kCount) pick(i, UINT32_MAX);
    pick(last, last_mask);
  }
}

// Very short lines that lie end to end go several to a register. Returns how many it moved.
template <typename Word>
int64_t gather_several_at_once(const Tile tile, const TileIndices<uint32_t> indices) {
  using L = Lanes<Word>;
  const int64_t n = indices.n, count = tile.entries.size, together = L::kCount / n;
  const bool shared = indices.line_step == 0;
  if (together < 2 || tile.lines.size < 4 * together || tile.lines.src != n * L::kBytes ||
      tile.lines.dst != count * L::kBytes || !(shared || indices.line_step == count)) {
    return 0;
  }
  typename L::Vector offsets{};
  for (int64_t line = 0; line < together; ++line) {
    for (int64_t i = 0; i < count; ++i)
      offsets[line * count + i] = line * n + (shared ? indices.data[i] : 0);
  }
  const uint32_t read = L::first(together * n), written = L::first(together * count);
  int64_t line = 0;
  for (; line + together <= tile.lines.size; line += together) {
    const auto words = L::read(tile.src + line * tile.lines.src, read);
    const auto picks = shared ? offsets : offsets + L::picks(indices.data + line * count);
    L::write(tile.dst + line * tile.lines.dst, written, L::permute(words, words, picks));
  }
  return line;
}

}  // namespace

bool fits_registers(int64_t n, Axis entries, Cell cell) {
  const int64_t bytes = cell.piece_bytes, longest = bytes == 8 ? 64 : bytes == 4 ? 256 : 512;
  return cell.is_word() && entries.dst == bytes && entries.src == bytes && n <= longest &&
         n <= 16 * entries.size;
}

void gather_in_registers(const Tile& tile, TileIndices<uint32_t> indices) {
  visit_word_type(tile.cell.piece_bytes, [&]<typename Word>(Word) {
    const int64_t done = gather_several_at_once<Word>(tile, indices);
    const int64_t vectors = ceil_div(indices.n, Lanes<Word>::kCount);
    [&]<int... Vectors>(std::integer_sequence<int, Vectors...>) {
      (void)((vectors <= Vectors &&
              (gather_line_by_line<Word, Vectors>(tile, indices, done), true)) ||
             ...);
    }(std::integer_sequence<int, 1, 2, 4, 6, 8, 10, 12, 14, 16>{});
  });
}

#else

bool fits_registers(int64_t, Axis, Cell) { return false; }

void gather_in_registers(const Tile&, TileIndices<uint32_t>) {}

#endif

}  // namespace batchops::cpu
