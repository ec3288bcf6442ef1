#include "cpu/derivatives/recycled.h"

#include <vector>

#include "plan/derivatives/lock.h"

namespace batchops::cpu {
namespace {

constexpr int64_t kLeastBytesRecycled = 64 << 10;

struct Pool {
  Pool() { blocks.reserve(kMostBytesRecycled / kLeastBytesRecycled); }

  std::vector<MemoryBlock> blocks;  // oldest first
  int64_t bytes = 0;
};

// Never destroyed, since a thread may end after the statics have.
Pool& pool = *new Pool;

}  // namespace

MemoryBlock take_block(int64_t bytes) {
  if (bytes >= kLeastBytesRecycled) {
    const std::lock_guard lock(shared_state_mutex);
    for (auto block = pool.blocks.end(); block != pool.blocks.begin();) {
      if (--block; block->bytes < bytes || block->bytes > bytes + bytes / 4) continue;
      MemoryBlock found = std::move(*block);
      pool.blocks.erase(block);
      pool.bytes -= found.bytes;
      return found;
    }
  }
  return {Scratch<char>(bytes), bytes};
}

void recycle_block(MemoryBlock block) noexcept {
  if (block.bytes < kLeastBytesRecycled || block.bytes > kMostBytesRecycled) return;
  const std::lock_guard lock(shared_state_mutex);
  auto kept = pool.blocks.begin();
  for (pool.bytes += block.bytes; pool.bytes > kMostBytesRecycled;) pool.bytes -= kept++->bytes;
  pool.blocks.erase(pool.blocks.begin(), kept);
  pool.blocks.push_back(std::move(block));
}

}  // namespace batchops::cpu
