// Argument checks. A failed one reaches Python as a ValueError.
#pragma once

#include <cstdint>
#include <span>
#include <sstream>
#include <stdexcept>

namespace batchops {

using Ints = std::span<const int64_t>;

inline std::ostream& operator<<(std::ostream& out, Ints values) {
  out << '[';
  for (size_t i = 0; i < values.size(); ++i) out << (i ? ", " : "") << values[i];
  return out << ']';
}

template <typename Error = std::invalid_argument, typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void refuse(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

template <typename... Parts>
inline void require(bool condition, const Parts&... message_parts) {
  if (!condition) refuse(message_parts...);
}

}  // namespace batchops
