// Checkpoints store only the seed and the epoch, so the permutation must never change.
#include "cpu/permutation.h"

#include "cpu/threads.h"

namespace fastbdr::FASTBDR_TARGET {
namespace {

// The finaliser of SplitMix64.
FASTBDR_INLINE uint64_t mix64(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A Feistel network on the smallest rows × columns grid that covers the size. Each round adds a
// hash of the row to the column, and then a hash of the column to the row, so it is a bijection.
class FeistelNetwork {
 public:
  explicit FeistelNetwork(const PermutationParams& params) {
    while (int64_t{1} << 2 * column_bits_ < params.size) ++column_bits_;
    row_count_ = static_cast<uint32_t>(ceil_div(params.size, int64_t{1} << column_bits_));
    // A small grid needs more rounds to mix.
    round_count_ = column_bits_ < 6 ? kMaxRounds : 4;
    uint64_t state = mix64(mix64(params.seed) + params.epoch);
    for (uint64_t& key : keys_) key = mix64(state += 0x9e3779b97f4a7c15);
  }

  template <int kCount>
  FASTBDR_INLINE void permute(uint32_t* values) const {
    const uint32_t column_mask = (1u << column_bits_) - 1;
    for (int round = 0; round < round_count_; ++round) {
      const auto row_key = static_cast<uint32_t>(keys_[round]);
      const auto column_key = static_cast<uint32_t>(keys_[round] >> 32);
      for (int i = 0; i < kCount; ++i) {
        uint32_t row = values[i] >> column_bits_;
        const uint32_t column = (values[i] + hash16(row + row_key)) & column_mask;
        row += hash16(column + column_key) * row_count_ >> 16;
        values[i] = (row < row_count_ ? row : row - row_count_) << column_bits_ | column;
      }
    }
  }

 private:
  static constexpr int kMaxRounds = 12;

  FASTBDR_INLINE static uint32_t hash16(uint32_t x) {
    x *= 0x9e3779b1;
    return (x ^ x >> 15) * 0x85ebca6b >> 16;
  }

  int column_bits_ = 0, round_count_;
  uint32_t row_count_;
  uint64_t keys_[kMaxRounds];
};

}  // namespace

void write_permutation(const PermutationParams& params) {
  constexpr int kBlockSize = 128;
  const FeistelNetwork network(params);
  parallel_for_chunks(ChunkedRange(params.count, 1 << 15), [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kBlockSize) {
      uint32_t values[kBlockSize];
      const auto first = static_cast<uint32_t>(params.first + begin * params.stride);
      for (uint32_t i = 0; i < kBlockSize; ++i)
        values[i] = first + i * static_cast<uint32_t>(params.stride);
      network.permute<kBlockSize>(values);
      for (int64_t i = 0, count = min<int64_t>(kBlockSize, end - begin); i < count; ++i) {
        // Cycle walking: permute again until the value is in range.
        while (values[i] >= params.size) network.permute<1>(values + i);
        params.entries[begin + i] = values[i];
      }
    }
  });
}

}  // namespace fastbdr::FASTBDR_TARGET
