// Stream compaction: the ascending indices of the true entries of a mask.
#pragma once

#include <cstdint>

#include "cpu/simd.h"

namespace fastbdr::FASTBDR_TARGET {

// For each 8-bit mask, the indices of its set bits.
template <class Int>
struct CompressTable {
  alignas(64) Int lanes[256][8] = {};

  constexpr CompressTable() {
    for (int pattern = 0; pattern < 256; ++pattern) {
      for (int flag = 0, count = 0; flag < 8; ++flag) {
        if (pattern >> flag & 1) lanes[pattern][count++] = flag;
      }
    }
  }
};
template <class Int>
inline constexpr CompressTable<Int> kCompressTable;

inline int64_t count_true(const bool* flags, int64_t begin, int64_t end) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(flags);
  int64_t count = 0;
  for (int64_t i = begin; i < end; ++i) count += bytes[i];
  return count;
}

// Writes the indices of the true flags in [begin, end), whose count must equal the size of
// [output, output_end).
inline void write_true_indices(const bool* flags, int64_t begin, int64_t end, int64_t* output,
                               int64_t* output_end) {
  int64_t i = begin;
  // Each iteration stores eight indices, and the next one overwrites the surplus.
  for (; i + 8 <= end && output_end - output >= 8; i += 8) {
    const auto bytes = load_as<uint64_t>(flags + i);
    // One product gathers the bytes' low bits in its top byte, and the other their sum.
    const int64_t* lanes = kCompressTable<int64_t>.lanes[bytes * 0x0102040810204080 >> 56];
    for (int j = 0; j < 8; j += kLanes<int64_t>) store(output + j, load(lanes + j) + i);
    output += bytes * 0x0101010101010101 >> 56;
  }
  for (; output < output_end; ++i) {
    *output = i;
    output += flags[i];
  }
}

}  // namespace fastbdr::FASTBDR_TARGET
