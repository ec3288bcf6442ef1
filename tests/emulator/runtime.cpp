// Runs one block at a time, with a fiber for each GPU thread. Kernels are compiled with
// -fsanitize=thread, but in place of its library this file receives their loads and stores.
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <string>

#include "emulator.h"
#include "memory.h"

namespace emulator {
namespace {

constexpr uint32_t kWarpSize = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class State { kReady, kAtBarrier, kAtShuffle, kDone };
enum Order { kForwards, kBackwards, kShuffled };

struct Thread {
  ucontext_t context;
  State state;
  int fences;
  uint32_t wanted_lane;
  uint64_t offered, received;
};

Thread threads[kMostThreads];
alignas(16) char stacks[kMostThreads][kStackBytes];
ucontext_t scheduler;
Memory memory;
std::mt19937 generator;

struct Launch {
  std::vector<Region> buffers;
  Order order;
  std::string failure;
  Entry entry;
  void** arguments;
  uint32_t blocks, size, block, thread;
  bool in_kernel;
} now;

void pause(State state) {
  threads[now.thread].state = state;
  swapcontext(&threads[now.thread].context, &scheduler);
}

void thread_main() {
  now.entry(now.arguments);
  pause(State::kDone);
}

std::vector<uint32_t> arranged(uint32_t count) {
  std::vector<uint32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (now.order == kBackwards) std::reverse(numbers.begin(), numbers.end());
  if (now.order == kShuffled) std::shuffle(numbers.begin(), numbers.end(), generator);
  return numbers;
}

// Lets each whole warp that waits at a shuffle go on, and says whether any did.
bool finish_shuffles() {
  bool any = false;
  for (Thread* warp = threads; warp + kWarpSize <= threads + now.size; warp += kWarpSize) {
    const auto waits = [](const Thread& thread) { return thread.state == State::kAtShuffle; };
    if (!std::all_of(warp, warp + kWarpSize, waits)) continue;
    for (Thread* lane = warp; lane < warp + kWarpSize; ++lane) {
      lane->received = warp[lane->wanted_lane].offered;
      lane->state = State::kReady;
    }
    any = true;
  }
  return any;
}

void run_block() {
  memory.start_block();
  for (uint32_t i = 0; i < now.size; ++i) {
    if (!threads[i].context.uc_stack.ss_sp) getcontext(&threads[i].context);
    threads[i].context.uc_stack = {stacks[i], 0, kStackBytes};
    makecontext(&threads[i].context, thread_main, 0);
    threads[i].state = State::kReady;
  }
  while (true) {
    for (const uint32_t i : arranged(now.size)) {
      if (threads[i].state != State::kReady) continue;
      now.thread = i;
      now.in_kernel = true;
      swapcontext(&scheduler, &threads[i].context);
      now.in_kernel = false;
      if (!now.failure.empty()) return;
    }
    if (finish_shuffles()) continue;
    const auto all_are = [](State state) {
      return std::all_of(threads, threads + now.size,
                         [=](const Thread& t) { return t.state == state; });
    };
    if (all_are(State::kDone)) return;
    if (!all_are(State::kAtBarrier)) {
      now.failure = "some threads skip a barrier or a shuffle that others wait at";
      return;
    }
    if (threads[0].fences & kFenceShared) memory.order_shared_accesses();
    for (uint32_t i = 0; i < now.size; ++i) threads[i].state = State::kReady;
  }
}

inline void access(const void* pointer, size_t bytes, size_t alignment, bool writes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (address - reinterpret_cast<uintptr_t>(stacks[now.thread]) < kStackBytes || !now.in_kernel)
    return;
  if (const char* fault = memory.judge(address, bytes, alignment, writes, now.thread)) fail(fault);
}

}  // namespace

void launch(Entry entry, void** arguments, uint32_t blocks, uint32_t size, size_t shared_bytes) {
  if (blocks == 0 || blocks > INT32_MAX || size == 0 || size > kMostThreads ||
      shared_bytes > kMostSharedBytes) {
    now.failure = "the launch is outside the limits of a GPU";
    return;
  }
  now.entry = entry;
  now.arguments = arguments;
  now.blocks = blocks;
  now.size = size;
  memory.start_launch(now.buffers.data(), now.buffers.size(), shared_bytes);
  for (const uint32_t block : arranged(blocks)) {
    now.block = block;
    if (now.failure.empty()) run_block();
  }
}

uint32_t thread_index() { return now.thread; }
uint32_t block_index() { return now.block; }
uint32_t block_count() { return now.blocks; }
uint32_t block_size() { return now.size; }

void barrier(int fences) {
  threads[now.thread].fences = fences;
  pause(State::kAtBarrier);
}

uint64_t exchange(uint64_t value, uint32_t lane) {
  Thread& self = threads[now.thread];
  self.offered = value;
  self.wanted_lane = lane % kWarpSize;
  pause(State::kAtShuffle);
  return self.received;
}

uint32_t atomic_or(uint32_t* word, uint32_t bits) {
  access(word, sizeof(*word), sizeof(*word), true);
  return std::exchange(*word, *word | bits);
}

void* shared_variable(int id, size_t bytes) { return memory.shared_variable(id, bytes); }

void fail(const char* message) {
  now.failure = message;
  pause(State::kDone);
  __builtin_unreachable();
}

extern "C" {

// Python calls these two around each launch.
void emulator_prepare(const Region* buffers, size_t count, Order order) {
  now.buffers.assign(buffers, buffers + count);
  now.order = order;
  now.failure.clear();
}

const char* emulator_failure() { return now.failure.c_str(); }

#define ON_ACCESS(bytes)                                                       \
  void __tsan_read##bytes(void* at) { access(at, bytes, bytes, false); }       \
  void __tsan_write##bytes(void* at) { access(at, bytes, bytes, true); }       \
  void __tsan_unaligned_read##bytes(void* at) { access(at, bytes, 1, false); } \
  void __tsan_unaligned_write##bytes(void* at) { access(at, bytes, 1, true); }
ON_ACCESS(1)
ON_ACCESS(2)
ON_ACCESS(4)
ON_ACCESS(8)
ON_ACCESS(16)

void __tsan_read_range(void* at, size_t bytes) { access(at, bytes, 1, false); }
void __tsan_write_range(void* at, size_t bytes) { access(at, bytes, 1, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}

}  // namespace emulator
