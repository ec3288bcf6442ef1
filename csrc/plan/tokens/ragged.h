// Where sequences of different lengths go when padded or joined. The op library, which reads
// tensors, and the module, which reads lists and arrays, share it.
#pragma once

#include <cstring>
#include <optional>
#include <vector>

#include "plan/strided.h"

namespace batchops {

// Names a sequence in an error message.
struct Sample {
  int64_t number;
  std::string_view field = "sequences";

  friend std::ostream& operator<<(std::ostream& out, const Sample& sample) {
    return out << "sample " << sample.number << " of " << sample.field;
  }
};

[[noreturn]] inline void refuse_overflow(Sample sample, int64_t item) {
  refuse(sample, ": item ", item, " does not fit in int64");
}

// For ids that were converted from uint64.
inline void require_no_wrapping(Ints ids, Sample sample) {
  const auto wrapped = std::ranges::find_if(ids, [](int64_t id) { return id < 0; });
  if (wrapped != ids.end()) refuse_overflow(sample, wrapped - ids.begin());
}

// A sequence held as an array, at any alignment.
struct IdArray {
  const char* data;
  int64_t length, step;
  IntegerType type;

  void copy_to(int64_t* __restrict out, Sample sample) const {
    visit_integer_type(type, [&]<typename Id>(Id) {
      const auto widen = [out, data = data, length = length](auto step) {
        for (int64_t i = 0; i < length; ++i) {
          Id id;
          std::memcpy(&id, data + i * step, sizeof(Id));
          out[i] = id;
        }
      };
      if (step != sizeof(Id)) return widen(step);
      if (sizeof(Id) < sizeof(int64_t)) return widen(std::integral_constant<int, sizeof(Id)>{});
      if (length > 0) std::memcpy(out, data, length * sizeof(Id));
    });
    if (type == IntegerType::kUInt64) require_no_wrapping(Ints(out, length), sample);
  }
};

inline void require_samples(Ints lengths) {
  require(!lengths.empty(), "the batch is empty: sequences must hold at least one sample");
}

struct Padding {
  int64_t width, value;
  bool left;

  // Writes a row of the mask and all of a row of `padded` but its ids, and returns their place.
  int64_t* frame(int64_t row, int64_t length, int64_t* padded, bool* mask) const {
    const int64_t gap = width - length, start = row * width;
    const int64_t ids_at = start + (left ? gap : 0), gap_at = start + (left ? 0 : length);
    std::fill_n(mask + ids_at, length, true);
    std::fill_n(mask + gap_at, gap, false);
    if (value == 0) {  // a constant, so that this one becomes memset
      std::fill_n(padded + gap_at, gap, 0);
    } else {
      std::fill_n(padded + gap_at, gap, int64_t{value});
    }
    return padded + ids_at;
  }
};

inline Padding plan_padding(Ints lengths, int64_t value, bool left, int64_t multiple_of,
                            std::optional<int64_t> max_length) {
  const int64_t limit = max_length.value_or(INT64_MAX);
  require_samples(lengths);
  require(multiple_of >= 1, "multiple_of must be at least 1, but is ", multiple_of);
  require(limit >= 0, "max_length must not be negative, but is ", limit);
  const auto longest = std::ranges::max_element(lengths);
  require(*longest <= limit, Sample{longest - lengths.begin()}, " has ", *longest,
          " tokens, but max_length is ", limit);
  const int64_t to_multiple = (multiple_of - *longest % multiple_of) % multiple_of;
  const int64_t width = *longest + std::min(to_multiple, limit - *longest);
  require(width <= INT64_MAX / int64_t{sizeof(int64_t)} / std::ssize(lengths), "a width of ", width,
          " is too large to allocate; check multiple_of");
  return {width, value, left};
}

// Where each sequence starts when they are laid end to end, and then where the last one ends.
inline std::vector<int64_t> plan_joining(Ints lengths, bool separated) {
  require_samples(lengths);
  std::vector<int64_t> starts(lengths.size() + 1);
  for (size_t i = 0; i < lengths.size(); ++i) {
    require(lengths[i] < INT64_MAX - starts[i], "sequences hold too many tokens to allocate");
    starts[i + 1] = starts[i] + lengths[i] + separated;
  }
  return starts;
}

}  // namespace batchops
