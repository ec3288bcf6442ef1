// Copies one cell, the data that moves as a unit, with code chosen for its size.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"
#include "plan/permute.h"

namespace batchops::cpu {

template <int Bytes>
struct ExactCopy {
  static constexpr int kBytes = Bytes;
  BATCHOPS_INLINE void operator()(char* to, const char* from) const { std::memcpy(to, from, Bytes); }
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

// A cache line or more.
struct LongCopy {
  int64_t bytes;
  BATCHOPS_INLINE void operator()(char* to, const char* from) const {
    const auto copy_line = [&](int64_t offset) {
      for (int64_t i = offset; i < offset + kCacheLineBytes; i += kVectorBytes) {
        store(to + i, load<Vec<uint8_t>>(from + i));
      }
    };
    const int64_t last = bytes - kCacheLineBytes;
    for (int64_t offset = 0; offset < last; offset += kCacheLineBytes) copy_line(offset);
    copy_line(last);
  }
};

template <typename Visit>
BATCHOPS_INLINE void visit_contiguous_copy(int64_t bytes, const Visit& visit) {
  switch (bytes) {
    case 1: return visit(ExactCopy<1>{});
    case 2: return visit(ExactCopy<2>{});
    case 3: return visit(ExactCopy<3>{});
    case 4: return visit(ExactCopy<4>{});
    case 8: return visit(ExactCopy<8>{});
  }
  if (bytes < 8) return visit(PairedCopy<4>{bytes});
  if (bytes <= 16) return visit(PairedCopy<8>{bytes});
  if (bytes <= 32) return visit(PairedCopy<16>{bytes});
  if (bytes <= 64) return visit(PairedCopy<32>{bytes});
  visit(LongCopy{bytes});
}

struct StridedCopy {
  Cell cell;
  __attribute__((noinline)) void operator()(char* to, const char* from) const {
    const Axis pieces = cell.pieces;
    visit_contiguous_copy(cell.piece_bytes, [=](auto copy) {
      for (int64_t i = 0; i < pieces.size; ++i) copy(to + i * pieces.dst, from + i * pieces.src);
    });
  }
};

// Calls visit(copy), where copy(to, from) copies one such cell.
template <typename Visit>
BATCHOPS_INLINE void visit_cell_copy(Cell cell, const Visit& visit) {
  cell.pieces.size == 1 ? visit_contiguous_copy(cell.piece_bytes, visit) : visit(StridedCopy{cell});
}

}  // namespace batchops::cpu
