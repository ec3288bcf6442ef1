// Scratch memory that later calls use again. The allocator hands large blocks back to the system,
// and faulting their pages in again can take as long as a small batch's arithmetic.
#pragma once

#include <utility>

#include "cpu/runtime.h"

namespace batchops::cpu {

constexpr int64_t kMostBytesRecycled = 32 << 20;  // by all threads together

struct MemoryBlock {
  Scratch<char> memory{0};
  int64_t bytes = 0;
};

MemoryBlock take_block(int64_t bytes);
void recycle_block(MemoryBlock block) noexcept;

// Uninitialised, and starts on a cache line.
template <typename T>
class Recycled {
 public:
  explicit Recycled(int64_t count = 0) {
    if (count > 0) block_ = take_block(count * sizeof(T));
  }

  Recycled(Recycled&& other) noexcept { std::swap(block_, other.block_); }

  Recycled& operator=(Recycled&& other) noexcept {
    std::swap(block_, other.block_);
    return *this;
  }

  ~Recycled() {
    if (block_.bytes > 0) recycle_block(std::move(block_));
  }

  T* data() const { return reinterpret_cast<T*>(block_.memory.data()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  MemoryBlock block_;
};

}  // namespace batchops::cpu
