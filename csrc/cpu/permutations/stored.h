// Reads rows of a user's index tensor into the same small buffers that drawn rows use.
#pragma once

#include "cpu/permutations/draw.h"
#include "plan/permute.h"

namespace batchops::cpu {

// Anything negative or above `limit` is read as `limit`. `slice` is whole rows, or a part of one.
template <typename Index>
void read_rows(const IndexRows& perm, RowSlice slice, uint64_t limit, Index* out) {
  visit_integer_type(perm.type, [&]<typename Stored>(Stored) {
    const auto read = [limit](const char* from) {
      return static_cast<Index>(std::min(static_cast<uint64_t>(load<Stored>(from)), limit));
    };
    perm.entries.for_each_run(slice.first_row * perm.count + slice.first, slice.rows * slice.count,
                              [&](int64_t done, Offsets start, Axis run) {
                                const char* __restrict from = perm.data + start.src;
                                Index* __restrict to = out + done;
                                if (run.src == sizeof(Stored)) {
                                  for (int64_t i = 0; i < run.size; ++i)
                                    to[i] = read(from + i * sizeof(Stored));
                                } else {
                                  for (int64_t i = 0; i < run.size; ++i)
                                    to[i] = read(from + i * run.src);
                                }
                              });
  });
}

}  // namespace batchops::cpu
