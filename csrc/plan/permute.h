// Reduces "permute these dims of this tensor" to a few plain loops.
//
// A group is one index of the `per` dims, and has one permutation. That permutes the n entries of
// each of the group's lines. An entry is a cell: the innermost data that moves together.
#pragma once

#include "plan/nest.h"
#include "plan/strided.h"

namespace batchops {

// The `dim` and `per` arguments for one tensor, checked and counted from 0.
struct Roles {
  std::vector<int64_t> dim, per;
  std::vector<int64_t> batch;  // the sizes of `per`
  int64_t length;              // the product of the sizes of `dim`
};

Roles plan_roles(const Strided& tensor, Ints dim, Ints per);

// Cuts `dims` into one list for each of `tensors` tensors: of the lengths in `counts`, or of equal
// length if there are none.
std::vector<Ints> split_dims(Ints dims, Ints counts, size_t tensors, const char* argument);

// The shape of `tensor` with `length` entries along the permuted dims. Part of several dims has no
// shape of its own, so they become one, where the first of them stood.
std::vector<int64_t> resized_shape(const Strided& tensor, const Roles& roles, int64_t length);

struct Cell {
  int64_t piece_bytes;  // contiguous on both sides
  Axis pieces;
  bool bypass_cache = false;  // a back end's choice, for a destination too large to stay cached

  int64_t bytes() const { return piece_bytes * pieces.size; }
  bool has_word_pieces() const { return piece_bytes <= 8 && 8 % piece_bytes == 0; }
  bool is_word() const { return pieces.size == 1 && has_word_pieces(); }
};

struct PermutePlan {
  char* dst;
  const char* src;
  int64_t n, k;  // k indices, each below n
  bool is_empty, in_place;
  Nest groups, repeats, entries;  // `repeats` covers the lines of one group
  Cell cell;

  // Whether each index moves one word of one line, whose entries are evenly spaced.
  bool moves_single_words() const {
    return repeats.size() == 1 && cell.is_word() && entries.depth() <= 1;
  }
};

// The two have one shape, except that one may be shorter along a single permuted dim, or `dst` may
// have the resized_shape of `src`. They are the same view or do not overlap.
PermutePlan plan_permute(const Strided& dst, const Strided& src, const Roles& roles);

// A user's index tensor, as `rows` rows of `count`.
struct IndexRows {
  const char* data;
  IntegerType type;
  int64_t rows, count;
  // In bytes, on the `src` side: over the indices of all rows, and over the first of each.
  Nest entries, starts;
  int64_t step;  // from one index of a row to the next

  int64_t index_bytes() const {
    return visit_integer_type(type, [](auto zero) { return sizeof(zero); });
  }
  bool has_packed_rows() const { return step == index_bytes(); }
  // Whether neighbouring rows lie closer together than the neighbouring indices of one.
  bool interleaves() const { return starts.innermost().src != 0 && starts.innermost().src < step; }
};

IndexRows plan_index_rows(const Strided& perm, IntegerType type);

// Refuses a `perm` whose shape is not [*sizes of per, k], for k up to the permuted length, or
// equal to it if `whole`.
void require_perm_fits(const Strided& perm, const Strided& tensor, const Roles& roles, bool whole);

}  // namespace batchops
