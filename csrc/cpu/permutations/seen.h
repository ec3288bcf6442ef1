// Sets that count the distinct indices in rows of `count` indices below `n`.
//
// A set has room for rows() rows: at most `most_rows`, and `least_rows` if it can afford them.
// marker(row) returns a call that adds an index to that row, until it is moved on. take_count()
// returns how many distinct indices all of them hold and empties the set.
#pragma once

#include <bit>
#include <functional>
#include <span>

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace batchops::cpu {

// A byte for each index. Marking is a store alone, so no mark waits for another.
class SeenFlags {
 public:
  // Threads that share a row merge their sets, which is quicker with bits.
  static bool suits(int64_t n, int64_t count, int64_t rows) {
    return n <= (rows >= thread_count() ? 1 << 20 : 1 << 17) && n / 96 <= count;
  }

  SeenFlags(int64_t n, int64_t, int64_t least_rows, int64_t most_rows)
      : n_(n),
        rows_(std::clamp<int64_t>(std::clamp(least_rows * n, kCachedFlags, kMostFlags) / n, 1,
                                  most_rows)),
        size_(round_up(rows_ * n, kVectorBytes)),
        flags_(size_) {
    std::memset(flags_.data(), 0, size_);
  }

  int64_t rows() const { return rows_; }

  struct Marker {
    uint8_t* flags;
    int64_t n;
    void operator()(uint64_t index) const { flags[index] = 1; }
    void next_row() { flags += n; }
  };

  Marker marker(int64_t row) const { return {flags_.data() + row * n_, n_}; }

  void add_all(const SeenFlags& other) {
    uint8_t* const flags = flags_.data();
    std::transform(flags, flags + size_, other.flags_.data(), flags, std::bit_or{});
  }

  int64_t take_count() {
    constexpr int64_t kBytesWithoutOverflow = 255 * kVectorBytes;
    uint8_t* const flags = flags_.data();
    int64_t total = 0;
    for (int64_t first = 0; first < size_; first += kBytesWithoutOverflow) {
      const int64_t end = std::min(size_, first + kBytesWithoutOverflow);
      Vec<uint8_t> sums{};
      for (int64_t i = first; i < end; i += kVectorBytes) {
        sums += load<Vec<uint8_t>>(flags + i);
        store(flags + i, Vec<uint8_t>{});
      }
      uint32_t sum = 0;
      for (int lane = 0; lane < kVectorBytes; ++lane) sum += sums[lane];
      total += sum;
    }
    return total;
  }

 private:
  static constexpr int64_t kCachedFlags = 4096, kMostFlags = 1 << 20;
  int64_t n_, rows_, size_;
  Scratch<uint8_t> flags_;
};

// The marker of a set that holds one row.
template <typename Add>
struct RowMarker : Add {
  RowMarker(Add add) : Add(add) {}
  void next_row() const {}
};

// A bit for each index, where bytes would outgrow the cache or be mostly unused.
class SeenBits {
 public:
  static bool suits(int64_t n, int64_t count) { return n / 512 <= count; }

  SeenBits(int64_t n, int64_t, int64_t, int64_t) : size_(ceil_div(n, 64)), words_(size_) {
    std::fill_n(words_.data(), size_, 0);
  }

  int64_t rows() const { return 1; }

  auto marker(int64_t) const {
    return RowMarker(
        [words = words_.data()](uint64_t index) { words[index / 64] |= 1ull << index % 64; });
  }

  void add_all(const SeenBits& other) {
    uint64_t* const words = words_.data();
    std::transform(words, words + size_, other.words_.data(), words, std::bit_or{});
  }

  int64_t take_count() {
    int64_t total = 0;
    for (uint64_t& word : std::span(words_.data(), size_))
      total += std::popcount(std::exchange(word, 0));
    return total;
  }

 private:
  int64_t size_;
  Scratch<uint64_t> words_;
};

// For a few indices out of many: a hash table, sparse enough that probes rarely collide.
class SeenHashes {
 public:
  SeenHashes(int64_t, int64_t count, int64_t, int64_t)
      : bits_(std::bit_width(static_cast<uint64_t>(6 * count))), slots_(int64_t{1} << bits_) {
    take_count();
  }

  int64_t rows() const { return 1; }

  auto marker(int64_t) {
    return RowMarker([this, slots = slots_.data(), bits = bits_](uint64_t index) {
      uint64_t slot = index * uint64_t{0x9E3779B97F4A7C15} >> (64 - bits);
      while (slots[slot] != kEmpty && slots[slot] != index) slot = (slot + 1) % (1ull << bits);
      count_ += std::exchange(slots[slot], index) == kEmpty;
    });
  }

  int64_t take_count() {
    std::fill_n(slots_.data(), int64_t{1} << bits_, kEmpty);
    return std::exchange(count_, 0);
  }

 private:
  static constexpr uint64_t kEmpty = UINT64_MAX;
  int bits_;
  Scratch<uint64_t> slots_;
  int64_t count_ = 0;
};

// Stands in for a set where the indices have been checked already, or are not to be.
struct Unchecked {
  int64_t most_rows;

  Unchecked(int64_t, int64_t, int64_t, int64_t most_rows) : most_rows(most_rows) {}
  int64_t rows() const { return most_rows; }
  static auto marker(int64_t) {
    return RowMarker([](uint64_t) {});
  }
  void add_all(const Unchecked&) {}
};

}  // namespace batchops::cpu
