#include "memory.h"

#include <dlfcn.h>

#include <cstring>

#include "emulator.h"

// CUDA kernels know this by name. The second half leaves room for gaps between variables.
uint4 batchops_shared_memory[2 * emulator::kMostSharedBytes / sizeof(uint4)];

namespace emulator {
namespace {

constexpr int kNobody = -1, kSeveral = -2;
constexpr int kPoison = 0xFF;  // NaN as a float, and far out of range as an index
constexpr size_t kGapBytes = 64;

const uintptr_t shared_start = reinterpret_cast<uintptr_t>(batchops_shared_memory);

bool is_in_a_library(uintptr_t address) {
  Dl_info info;
  return dladdr(reinterpret_cast<void*>(address), &info) != 0;
}

}  // namespace

void Memory::start_launch(const Region* buffers, size_t count, size_t shared_bytes) {
  buffers_.assign(buffers, buffers + count);
  shared_ = {{shared_start, shared_start + shared_bytes, true}};
  variables_.clear();
  shared_bytes_ = shared_bytes;
}

void Memory::start_block() {
  std::memset(batchops_shared_memory, kPoison, shared_.back().end - shared_start);
  order_shared_accesses();
}

void* Memory::shared_variable(int id, size_t bytes) {
  if (const auto known = variables_.find(id); known != variables_.end()) return known->second;
  constexpr size_t kMostMetalBytes = 32 << 10;
  shared_bytes_ += (bytes + 15) / 16 * 16;
  if (shared_bytes_ > kMostMetalBytes) fail("more than 32 KB of threadgroup memory");
  const uintptr_t begin = (shared_.back().end / kGapBytes + 2) * kGapBytes;
  shared_.push_back({begin, begin + bytes, true});
  return variables_[id] = std::memset(reinterpret_cast<void*>(begin), kPoison, bytes);
}

const char* Memory::judge(uintptr_t address, size_t bytes, size_t alignment, bool writes,
                          int thread) {
  if (address - shared_start < sizeof(batchops_shared_memory)) {
    if (address % alignment != 0) return "misaligned access to shared memory";
    for (const Region& variable : shared_) {
      if (variable.holds(address, bytes))
        return judge_shared(address - shared_start, bytes, writes, thread);
    }
    return "access out of bounds in shared memory";
  }
  for (const Region& buffer : buffers_) {
    if (!buffer.holds(address, bytes) || (writes && !buffer.writable)) continue;
    // Only tensors are writable; the compiler reads parameters in words of its own choosing.
    return buffer.writable && address % alignment != 0 ? "misaligned access to a buffer" : nullptr;
  }
  if (writes) return "write out of bounds";
  if (!is_in_a_library(address)) return "read out of bounds";
  buffers_.push_back({address, address + bytes, false});  // one of the kernel's constants
  return nullptr;
}

const char* Memory::judge_shared(size_t offset, size_t bytes, bool writes, int thread) {
  for (size_t i = offset; i < offset + bytes; ++i) {
    Touches& touches = touches_[i];
    if (touches.epoch != epoch_) touches = {epoch_, kNobody, kNobody};
    const auto is_other = [&](int toucher) { return toucher != kNobody && toucher != thread; };
    if (is_other(touches.writer) || (writes && is_other(touches.reader))) {
      return "race in shared memory: a barrier is missing";
    }
    if (writes) {
      touches.writer = thread;
    } else {
      touches.reader = is_other(touches.reader) ? kSeveral : thread;
    }
  }
  return nullptr;
}

}  // namespace emulator
