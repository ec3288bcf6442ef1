// Judges every load and store of a kernel: its bounds, its alignment, and races within a block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace emulator {

constexpr size_t kMostSharedBytes = 64 << 10;  // of the smallest card that the CUDA build serves

struct Region {
  uintptr_t begin, end;
  bool writable;

  bool holds(uintptr_t address, size_t bytes) const {
    return begin <= address && address + bytes <= end;
  }
};

class Memory {
 public:
  void start_launch(const Region* buffers, size_t count, size_t shared_bytes);
  void start_block();
  void order_shared_accesses() { ++epoch_; }

  void* shared_variable(int id, size_t bytes);

  // Null if the access is allowed, or else what is wrong with it.
  const char* judge(uintptr_t address, size_t bytes, size_t alignment, bool writes, int thread);

 private:
  // Who has touched one byte of shared memory since the last barrier.
  struct Touches {
    uint64_t epoch = 0;
    int writer, reader;
  };

  const char* judge_shared(size_t offset, size_t bytes, bool writes, int thread);

  std::vector<Region> buffers_, shared_;
  std::map<int, void*> variables_;
  size_t shared_bytes_ = 0;
  std::vector<Touches> touches_{2 * kMostSharedBytes};
  uint64_t epoch_ = 0;
};

}  // namespace emulator
