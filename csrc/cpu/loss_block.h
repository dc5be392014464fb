// Cache blocking of the losses: blocks that fit the L1 cache, converted to acc_t and masked.
#pragma once

#include <type_traits>

#include "common/backend.h"
#include "cpu/convert.h"

namespace fastbdr::FASTBDR_TARGET {

inline constexpr int64_t kBlockSize = 4096;

template <class acc_t>
struct LossBlock {
  const acc_t* losses;  // with NaN for padding
  int64_t size;
  int64_t start;  // within the whole input
  int64_t padding_count;

  // Pads the last vector with `fill_value`. Loads `Unroll` vectors before it visits the first.
  template <int Unroll = 1, class Visit>
  FASTBDR_INLINE void for_each_vector(acc_t fill_value, Visit visit) const {
    using V = Vector<acc_t>;
    const acc_t* next = losses;
    const int64_t remainder = size % kLanes<acc_t>;
    const acc_t* const end = next + size - remainder;
    while (end - next >= Unroll * kLanes<acc_t>) {
      V loaded[Unroll];
#pragma GCC unroll 8
      for (int i = 0; i < Unroll; ++i, next += kLanes<acc_t>) loaded[i] = load(next);
#pragma GCC unroll 8
      for (int i = 0; i < Unroll; ++i) visit(loaded[i]);
    }
    for (; Unroll > 1 && next < end; next += kLanes<acc_t>) visit(load(next));
    if (remainder)
      visit(iota<V>() < acc_t(remainder) ? load_widened(next, remainder) : splat<V>(fill_value));
  }
};

// With `replaces_infinities`, ±inf becomes NaN, so that comparisons need no finiteness test.
template <class T, class Visit>
void for_each_block(const ThresholdParams& params, int64_t begin, int64_t end,
                    bool replaces_infinities, Visit visit) {
  using acc_t = acc_type<T>;
  alignas(kVectorBytes) acc_t buffer[kBlockSize];
  for (int64_t start = begin; start < end; start += kBlockSize) {
    const T* stored = static_cast<const T*>(params.losses) + start;
    LossBlock<acc_t> block = {buffer, min(kBlockSize, end - start), start, 0};
    if (std::is_same_v<T, acc_t> && !replaces_infinities) {
      block.losses = reinterpret_cast<const acc_t*>(stored);
    } else {
      for (int64_t i = 0; i < block.size; i += kLanes<acc_t>) {
        const auto losses = load_widened(stored + i, block.size - i);
        store(buffer + i, losses + (losses - losses));  // inf − inf is NaN
      }
    }
    if (params.mask) {
      const auto* mask = reinterpret_cast<const uint8_t*>(params.mask) + start;
      int32_t padding_count = 0;
      for (int64_t i = 0; i < block.size; ++i) {
        const acc_t loss = block.losses[i];
        buffer[i] = mask[i] ? loss : kNaN<acc_t>;
        padding_count += !mask[i];
      }
      block.losses = buffer;
      block.padding_count = padding_count;
    }
    visit(block);
  }
}

}  // namespace fastbdr::FASTBDR_TARGET
