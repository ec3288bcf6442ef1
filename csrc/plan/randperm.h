// Which rows of the seeded stream to draw.
#pragma once

#include "core/stream.h"
#include "plan/strided.h"

namespace batchops {

// Numbers the rows of a batch. There is one key, except under vmap, where each has its own rows.
struct Stream {
  const int64_t* keys;
  int64_t rows_per_key;
  int64_t row_offset;
  bool inverse;
  const int64_t* chosen_rows = nullptr;  // if set, row r stands for chosen_rows[r]

  int64_t key_of_row(int64_t row) const { return row < rows_per_key ? 0 : row / rows_per_key; }

  RowStream<uint32_t> of_row(int64_t row, int64_t n) const {
    if (chosen_rows) row = chosen_rows[row];
    const int64_t key = key_of_row(row);
    return row_stream(keys[key], row_offset + (row - key * rows_per_key), n);
  }
};

// `keys` is contiguous int64, and its shape is the start of `batch`.
Stream plan_stream(const Strided& keys, Ints batch, int64_t row_offset, bool inverse);

// Refuses sizes for which "the first k entries of a row of n" has no meaning.
void require_first_k(int64_t k, int64_t n);

struct RandpermPlan {
  Stream stream;
  int64_t rows, n, k;
  IntegerType type;
  bool sort;
  const int64_t* lengths = nullptr;  // one for each row
  void* out = nullptr;               // contiguous [rows, k]
};

RandpermPlan plan_randperm(const Stream& stream, Ints batch, int64_t n, int64_t k, IntegerType type,
                           bool sort);

}  // namespace batchops
