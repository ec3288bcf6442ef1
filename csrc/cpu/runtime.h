// What the kernels need from their host: threads and scratch memory. csrc/ops/runtime.cpp
// supplies the threads from torch's pool.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>

#include "plan/rounding.h"

namespace batchops::cpu {

int thread_count();

// Calls `task` on at most thread_count() disjoint ranges that cover [0, count).
void run_on_threads(int64_t count, int64_t grain, void (*task)(int64_t, int64_t, void*),
                    void* context);

// Calls body(begin, end) once a thread, with about `grain` items or more each.
template <typename Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  if (count < 2 * grain) return body(int64_t{0}, count);
  // An exception that crossed torch's C interface would lose its message.
  std::exception_ptr failure;
  std::once_flag first_failure;
  auto guarded = [&](int64_t begin, int64_t end) {
    try {
      body(begin, end);
    } catch (...) {
      std::call_once(first_failure, [&] { failure = std::current_exception(); });
    }
  };
  const auto task = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(guarded)*>(context))(begin, end);
  };
  run_on_threads(count, std::max<int64_t>(grain, 1), task, &guarded);
  if (failure) std::rethrow_exception(failure);
}

// The ranges of a parallel_for, fixed beforehand so that each can be given scratch of its own.
class Split {
 public:
  Split(int64_t count, int64_t grain) : count_(count) {
    const int64_t parts =
        count < 2 * grain ? 1 : std::min<int64_t>(thread_count(), ceil_div(count, grain));
    longest_ = std::max<int64_t>(ceil_div(count, parts), 1);
  }

  int64_t parts() const { return ceil_div(count_, longest_); }
  int64_t longest() const { return longest_; }

  // From one part's scratch to the next's. A page lies between them, since a core that streams
  // through its own scratch fetches past the end, and would take lines from its neighbour.
  int64_t scratch_step(int64_t bytes) const {
    constexpr int64_t kPageBytes = 4096;
    return bytes == 0 || parts() == 1 ? bytes : round_up(bytes, kPageBytes) + kPageBytes;
  }

  // Calls body(part, begin, end) for each part.
  template <typename Body>
  void run(const Body& body) const {
    parallel_for(parts(), 1, [&](int64_t part, int64_t end) {
      for (; part < end; ++part)
        body(part, part * longest_, std::min((part + 1) * longest_, count_));
    });
  }

 private:
  int64_t count_, longest_;
};

constexpr int64_t kCacheLineBytes = 64;

// While a call's buffers total less than this, glibc hands back memory that was touched before.
constexpr int64_t kLeastPagedTotal = 32 << 20;

// First touching a large fresh buffer in 4 KB pages can cost more than the kernel that fills it.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePageBytes = 2 << 20;
  if (bytes < 2 * kHugePageBytes) return;
  const int64_t begin = reinterpret_cast<intptr_t>(data), first = round_up(begin, kHugePageBytes);
  const int64_t whole_pages = (begin + bytes - first) / kHugePageBytes;
  madvise(reinterpret_cast<void*>(first), whole_pages * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

// Uninitialised memory that starts on a cache line.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    if (count == 0) return;
    const int64_t bytes = count * sizeof(T);
    block_.reset(std::malloc(bytes + kCacheLineBytes));
    if (!block_) {
      throw std::runtime_error("batchops: cannot allocate " + std::to_string(bytes) +
                               " bytes of scratch memory");
    }
    if (bytes >= kLeastPagedTotal) prefer_huge_pages(block_.get(), bytes);
    data_ =
        reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(block_.get()), kCacheLineBytes));
  }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  std::unique_ptr<void, Free> block_;
  T* data_ = nullptr;
};

}  // namespace batchops::cpu
