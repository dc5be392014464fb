// A target class or a sample index that is out of range. The CPU backend throws it immediately. A
// CUDA kernel stores it, and the host throws it at the next synchronization.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace fastbdr {

// Whether 0 ≤ value < limit.
FASTBDR_INLINE bool in_range(int64_t value, int64_t limit) {
  return static_cast<uint64_t>(value) < static_cast<uint64_t>(limit);
}

struct RangeError {
  enum Kind : int64_t { kNone, kTarget, kIndex };

  Kind kind;
  int64_t value;
  int64_t limit;

  // Throws std::out_of_range unless `kind` is kNone.
  void throw_if_set() const;
};

}  // namespace fastbdr
