// Bijection rows. The lanes hold consecutive entries of one row or, when only the first few
// entries are wanted, the same entry of consecutive rows.
#include "core/bijection.h"
#include "cpu/permutations/draw.h"

namespace batchops::cpu {
namespace {

// A round is one long chain of multiplies, so full rows keep twice as many vectors in flight.
using Lanes = Words<4>;
using DoubleLanes = Words<8>;
static_assert(DoubleLanes::kSize <= kIndexSlack);

template <bool Inverse, typename Word, typename Key>
BATCHOPS_INLINE Word pass(Word index, DigitRanges ranges, const RoundKeys<Key>& keys) {
  const WordPair<Word> digits = feistel<Inverse, Word>(
      {index & ((1u << ranges.low_bits) - 1), index >> ranges.low_bits}, ranges, keys);
  return digits.high << ranges.low_bits | digits.low;
}

BATCHOPS_INLINE uint64_t first_lanes(int64_t count) {
  return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
}

// Entries that land past the row are set aside, then sent through again in full vectors.
template <bool Inverse>
void draw_along_row(const RoundKeys<uint32_t>& keys, uint32_t n, uint32_t first, int count,
                    uint32_t* out) {
  const DigitRanges ranges = digit_ranges(n);
  int drawn = 0;
  for (; count - drawn > Lanes::kSize; drawn += DoubleLanes::kSize) {
    pass<Inverse>(DoubleLanes::counting_from(first + drawn), ranges, keys).write(out + drawn);
  }
  if (drawn < count)
    pass<Inverse>(Lanes::counting_from(first + drawn), ranges, keys).write(out + drawn);

  uint16_t strays[kIndicesPerTile];
  int stray_count = 0;
  for (int done = 0; done < count; done += Lanes::kSize) {
    for_each_set_bit((Lanes(n - 1) < Lanes::read(out + done)) & first_lanes(count - done),
                     [&](int lane) { strays[stray_count++] = done + lane; });
  }
  while (stray_count > 2) {
    uint32_t entries[Lanes::kSize] = {};
    const int taken = std::min(stray_count, Lanes::kSize), base = stray_count -= taken;
    for (int i = 0; i < taken; ++i) entries[i] = out[strays[base + i]];
    pass<Inverse>(Lanes::read(entries), ranges, keys).write(entries);
    for (int i = 0; i < taken; ++i) {
      const uint16_t position = strays[base + i];
      out[position] = entries[i];
      strays[stray_count] = position;
      stray_count += entries[i] >= n;
    }
  }
  for (int i = 0; i < stray_count; ++i) {
    out[strays[i]] = bijection<Inverse>(out[strays[i]], n, ranges, keys);
  }
}

template <bool Inverse>
void draw_across_rows(const Stream& stream, uint32_t n, RowSlice slice, uint32_t* out) {
  const DigitRanges ranges = digit_ranges(n);
  const RoundKeys<Lanes> keys =
      round_keys(lane_streams<Lanes>(stream, slice.first_row, slice.rows, n));
  for (int64_t i = 0; i < slice.count; ++i) {
    Lanes entries = pass<Inverse>(Lanes(slice.first + i), ranges, keys);
    while ((Lanes(n - 1) < entries) & first_lanes(slice.rows)) {
      const Lanes again = pass<Inverse>(entries, ranges, keys);
      entries = Lanes::from_parts(
          [&](int p) { return entries.part[p] < n ? entries.part[p] : again.part[p]; });
    }
    uint32_t column[Lanes::kSize];
    entries.write(column);
    for (int row = 0; row < slice.rows; ++row) out[row * slice.count + i] = column[row];
  }
}

template <bool Inverse>
void draw_long(const Stream& stream, uint32_t n, RowSlice slice, uint32_t* out) {
  for (int64_t done = 0; done < slice.rows;) {
    const int64_t row = slice.first_row + done;
    const int64_t rows = std::min<int64_t>(slice.rows - done, Lanes::kSize);
    if (slice.count <= rows) {
      draw_across_rows<Inverse>(stream, n, {row, rows, slice.first, slice.count},
                                out + done * slice.count);
      done += rows;
      continue;
    }
    const RoundKeys<uint32_t> keys = round_keys(stream.of_row(row, n));
    for (int64_t i = 0; i < slice.count; i += kIndicesPerTile) {
      draw_along_row<Inverse>(keys, n, slice.first + i, std::min(slice.count - i, kIndicesPerTile),
                              out + done * slice.count + i);
    }
    ++done;
  }
}

// Indices no longer fit a lane here, but their two digits do.
template <bool Inverse>
void draw_huge(const Stream& stream, uint64_t n, RowSlice slice, uint64_t* out) {
  const DigitRanges ranges = digit_ranges(n);
  uint32_t low[Lanes::kSize] = {}, high[Lanes::kSize] = {};
  for (int64_t row = slice.first_row; row < slice.first_row + slice.rows; ++row) {
    const RoundKeys<uint32_t> keys = round_keys(stream.of_row(row, n));
    for (int64_t done = 0; done < slice.count; done += Lanes::kSize) {
      const int count = std::min<int64_t>(slice.count - done, Lanes::kSize);
      for (int i = 0; i < count; ++i) {
        const WordPair<uint32_t> digits = to_digits(slice.first + done + i, ranges);
        low[i] = digits.low;
        high[i] = digits.high;
      }
      const auto digits =
          feistel<Inverse, Lanes>({Lanes::read(low), Lanes::read(high)}, ranges, keys);
      digits.low.write(low);
      digits.high.write(high);
      for (int i = 0; i < count; ++i) {
        const uint64_t entry = from_digits({low[i], high[i]}, ranges);
        *out++ = entry < n ? entry : bijection<Inverse>(entry, n, ranges, keys);
      }
    }
  }
}

}  // namespace

void draw_long_rows(const Stream& stream, int64_t n, RowSlice slice, uint32_t* out) {
  (stream.inverse ? draw_long<true> : draw_long<false>)(stream, n, slice, out);
}

void draw_huge_rows(const Stream& stream, int64_t n, RowSlice slice, uint64_t* out) {
  (stream.inverse ? draw_huge<true> : draw_huge<false>)(stream, n, slice, out);
}

}  // namespace batchops::cpu
