// A seeded permutation of [0, size) with random access, so that each rank computes only its own
// shard of an epoch.
#pragma once

#include <cstdint>

#include "cpu/isa.h"

namespace fastbdr {

// Requests the entries at `first`, `first + stride`, ..., all of them below `size`.
struct PermutationParams {
  static constexpr int64_t kMaxSize = int64_t{1} << 32;

  int64_t size;
  uint64_t seed, epoch;
  int64_t first, stride, count;
  int64_t* entries;
};

FASTBDR_PER_ISA(void write_permutation(const PermutationParams& params);)

}  // namespace fastbdr
