// Stream compaction of the losses above a bound, so that only those are converted to double.
#pragma once

#include "cpu/compaction.h"
#include "cpu/convert.h"

namespace fastbdr::FASTBDR_TARGET {

#ifdef __AVX2__
// One bit for each lane, set where a < b.
FASTBDR_INLINE unsigned get_less_bits(Floats a, Floats b) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
#else
  return _mm256_movemask_ps(Floats(a < b));
#endif
}

// Moves the 32-bit lanes that `bits` selects to the front.
template <class V>
FASTBDR_INLINE V compress(V values, unsigned bits) {
#ifdef __AVX512F__
  return V(_mm512_mask_compress_ps(Floats(values), bits, Floats(values)));
#else
  const auto order = load_as<__m256i>(kCompressTable<int32_t>.lanes[bits]);
  return V(_mm256_permutevar8x32_ps(Floats(values), order));
#endif
}
#endif

// Without a compress instruction, the other lanes are stored too, as `fill_value`.
template <class acc_t>
class CompressStore {
  using V = Vector<acc_t>;
  static constexpr bool kCompresses = kVectorBytes > 16 && sizeof(acc_t) == sizeof(float);

 public:
  // `output` must have capacity for every lane that is added.
  FASTBDR_INLINE CompressStore(acc_t* output, acc_t lower_bound, acc_t fill_value)
      : begin_(output),
        end_(output),
        lower_bound_(splat<V>(lower_bound)),
        fill_value_(splat<V>(fill_value)) {}

  FASTBDR_INLINE void add(V losses) {
    if constexpr (kCompresses) {
#ifdef __AVX2__
      const unsigned bits = get_less_bits(lower_bound_, losses);
      store(end_, compress(losses, bits));
      end_ += __builtin_popcount(bits);
#endif
    } else {
      counts_ -= losses > lower_bound_;
      store(end_, losses > lower_bound_ ? losses : fill_value_);
      end_ += kLanes<acc_t>;
    }
  }

  FASTBDR_INLINE int64_t get_stored_count() const { return end_ - begin_; }
  FASTBDR_INLINE int64_t get_selected_count() const {
    return kCompresses ? get_stored_count() : reduce_sum(counts_);
  }

 private:
  acc_t *begin_, *end_;
  V lower_bound_, fill_value_;
  IntsLike<V> counts_ = {};
};

}  // namespace fastbdr::FASTBDR_TARGET
