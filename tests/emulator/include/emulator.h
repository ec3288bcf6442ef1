// What emulated kernels call, and what the two dialects share.
#pragma once

#include <math.h>
#include <stdint.h>

#include <cstddef>
#include <cstring>
#include <type_traits>
#include <utility>

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

namespace emulator {

// Runs one thread of a kernel, given the address of each argument.
using Entry = void (*)(void** arguments);

void launch(Entry entry, void** arguments, uint32_t blocks, uint32_t threads, size_t shared_bytes);

uint32_t thread_index();
uint32_t block_index();
uint32_t block_count();
uint32_t block_size();

// Which memory a barrier orders.
enum Fence { kFenceShared = 1, kFenceGlobal = 2 };
void barrier(int fences);

// The value that `lane` of this thread's warp passes to the same call.
uint64_t exchange(uint64_t value, uint32_t lane);

template <typename T>
T shuffle(T value, uint32_t lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = exchange(bits, lane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

uint32_t atomic_or(uint32_t* word, uint32_t bits);

// A variable in this block's shared memory. `id` tells the declarations of a kernel apart.
void* shared_variable(int id, size_t bytes);

[[noreturn]] void fail(const char* message);

inline uint64_t multiply_high(uint64_t a, uint64_t b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

}  // namespace emulator
