// The writes of one call, held back until the scratch memory for all of them has been allocated.
// A call that runs out of memory therefore leaves its tensors as they were.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cpu/runtime.h"

namespace batchops::cpu {

class WriteQueue {
 public:
  // A write must allocate nothing. Writes take turns at one block of scratch.
  using Write = std::function<void(char* scratch)>;

  void add(int64_t scratch_bytes, Write write) {
    scratch_bytes_ = std::max(scratch_bytes_, scratch_bytes);
    writes_.push_back(std::move(write));
  }

  // Calls `announce` once nothing is left that could fail, and then makes the writes in order.
  template <typename Announce>
  void run(const Announce& announce) const {
    const Scratch<char> scratch(scratch_bytes_);
    announce();
    for (const Write& write : writes_) write(scratch.data());
  }

  void run() const {
    run([] {});
  }

 private:
  int64_t scratch_bytes_ = 0;
  std::vector<Write> writes_;
};

}  // namespace batchops::cpu
