// Argument checks. They throw std::invalid_argument, which reaches Python as ValueError.
#pragma once

#include <cstdint>
#include <iterator>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace fastbdr::knn {

// The message is the concatenation of `parts`, which are strings and numbers.
template <class... Parts>
void check_argument(bool condition, const Parts&... parts) {
  if (condition) return;
  const auto to_string = []<class T>(const T& part) {
    if constexpr (std::is_arithmetic_v<T>) {
      return std::to_string(part);
    } else {
      return std::string(part);
    }
  };
  throw std::invalid_argument((... + to_string(parts)));
}

void check_length(const char* name, const auto& values, int64_t expected) {
  check_argument(std::ssize(values) == expected, name, " must have length ", expected, ", got ",
                 values.size());
}

inline void check_range(const char* name, int64_t value, int64_t low, int64_t high) {
  check_argument(low <= value && value <= high, name, " must be in [", low, ", ", high, "], got ",
                 value);
}

}  // namespace fastbdr::knn
