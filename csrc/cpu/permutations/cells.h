// Copies one cell, the data that moves as a unit, with code chosen for its size.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"
#include "plan/permute.h"

namespace batchops::cpu {

// `to` is aligned. The thread must call finish_bypassing_cache() before others read the data.
BATCHOPS_INLINE void store_bypassing_cache(char* to, Vec<uint8_t> value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(value));
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(value));
#elif defined(__SSE2__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(value));
#else
  store(to, value);  // Arm cores detect whole-line writes themselves
#endif
}

BATCHOPS_INLINE void finish_bypassing_cache() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

template <typename T>
struct WordCopy {
  using Word = T;
  BATCHOPS_INLINE void operator()(char* to, const char* from) const { store(to, load<T>(from)); }
};

// Between Bytes and twice as many, as two copies that overlap.
template <int Bytes>
struct PairedCopy {
  int64_t bytes;
  BATCHOPS_INLINE void operator()(char* to, const char* from) const {
    std::memcpy(to, from, Bytes);
    std::memcpy(to + bytes - Bytes, from + bytes - Bytes, Bytes);
  }
};

// The hardware's own prefetching serves longer cells, and its string copy does not read them first.
constexpr int64_t kLongestFetchedCell = 32 << 10;

// A cache line or more.
struct LongCopy {
  int64_t bytes;
  bool bypass_cache = false;

  // Asks the cache for one line of `coming` with each line copied, if `Fetch`.
  template <bool Fetch = false>
  BATCHOPS_INLINE void operator()(char* to, const char* from, const char* coming = nullptr) const {
    if (bytes > kLongestFetchedCell && !bypass_cache) return void(std::memcpy(to, from, bytes));
    const int64_t last = bytes - kCacheLineBytes;
    int64_t offset = -reinterpret_cast<uintptr_t>(to) % kCacheLineBytes;
    if (offset != 0) copy_line<false>(to, from);
    if (Fetch) __builtin_prefetch(coming);
    for (; offset <= last; offset += kCacheLineBytes) {
      if (Fetch) __builtin_prefetch(coming + offset + kCacheLineBytes - 1);
      bypass_cache ? copy_line<true>(to + offset, from + offset)
                   : copy_line<false>(to + offset, from + offset);
    }
    if (offset == bytes) return;
    if (Fetch) __builtin_prefetch(coming + bytes - 1);
    copy_line<false>(to + last, from + last);
  }

 private:
  template <bool BypassCache>
  static BATCHOPS_INLINE void copy_line(char* to, const char* from) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kCacheLineBytes; i += kVectorBytes) {
      const auto part = load<Vec<uint8_t>>(from + i);
      BypassCache ? store_bypassing_cache(to + i, part) : store(to + i, part);
    }
  }
};

// How far ahead of the copy random cells are fetched, to cover the latency of memory.
constexpr int64_t kFetchAheadBytes = 8 << 10;

template <typename Copy>
BATCHOPS_INLINE void copy_and_fetch(Copy copy, char* to, const char* from, const char* coming) {
  if constexpr (std::is_same_v<Copy, LongCopy>) {
    if (copy.bytes <= kLongestFetchedCell) return copy.template operator()<true>(to, from, coming);
  }
  __builtin_prefetch(coming);
  copy(to, from);
}

// Calls `visit` with a zero of the unsigned type of 1, 2, 4 or 8 bytes.
template <typename Visit>
BATCHOPS_INLINE void visit_word_type(int64_t bytes, const Visit& visit) {
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  bytes == 4 ? visit(uint32_t{}) : visit(uint64_t{});
}

template <typename Visit>
BATCHOPS_INLINE void visit_piece_copy(Cell cell, const Visit& visit) {
  const int64_t bytes = cell.piece_bytes;
  if (cell.has_word_pieces())
    return visit_word_type(bytes, [&]<typename Word>(Word) { visit(WordCopy<Word>{}); });
  if (bytes == 3) return visit(PairedCopy<2>{bytes});
  if (bytes < 8) return visit(PairedCopy<4>{bytes});
  if (bytes <= 16) return visit(PairedCopy<8>{bytes});
  if (bytes <= 32) return visit(PairedCopy<16>{bytes});
  if (bytes <= 64) return visit(PairedCopy<32>{bytes});
  visit(LongCopy{bytes, cell.bypass_cache});
}

struct StridedCopy {
  Cell cell;
  __attribute__((noinline)) void operator()(char* to, const char* from) const {
    const Axis pieces = cell.pieces;
    visit_piece_copy(cell, [=](auto copy) {
      for (int64_t i = 0; i < pieces.size; ++i) copy(to + i * pieces.dst, from + i * pieces.src);
    });
  }
};

// Calls visit(copy), where copy(to, from) copies one such cell.
template <typename Visit>
BATCHOPS_INLINE void visit_cell_copy(Cell cell, const Visit& visit) {
  cell.pieces.size == 1 ? visit_piece_copy(cell, visit) : visit(StridedCopy{cell});
}

}  // namespace batchops::cpu
