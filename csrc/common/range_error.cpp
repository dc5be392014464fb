#include "common/range_error.h"

#include <stdexcept>
#include <string>

namespace fastbdr {

void RangeError::throw_if_set() const {
  if (kind == kNone) return;
  const bool is_target = kind == kTarget;
  throw std::out_of_range((is_target ? "target " : "index ") + std::to_string(value) +
                          " is out of range for " + std::to_string(limit) +
                          (is_target ? " classes" : " samples"));
}

}  // namespace fastbdr
