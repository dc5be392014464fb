// Scalar quantization of floats to signed bytes, so that one instruction compares four vectors.
// It needs AVX2 or AVX-512.
#pragma once

#include "cpu/float_sums.h"

namespace fastbdr::FASTBDR_TARGET {

using Codes = Vector<int8_t>;
using UnsignedCodes = Vector<uint8_t>;

#if defined(__AVX512F__)

// x · scale − offset, rounded once.
FASTBDR_INLINE Floats multiply_subtract(Floats x, float scale, float offset) {
  return _mm512_fmsub_ps(x, splat<Floats>(scale), splat<Floats>(offset));
}

// Truncates values of a magnitude below 2³¹, with saturation.
FASTBDR_INLINE Codes quantize(const Floats (&x)[kGroupVectors]) {
  const auto to_ints = [&](int i) { return __m512i(__builtin_convertvector(x[i], Vector<int>)); };
  const auto packed = Vector<int>(_mm512_packs_epi16(_mm512_packs_epi32(to_ints(0), to_ints(1)),
                                                     _mm512_packs_epi32(to_ints(2), to_ints(3))));
  return Codes(__builtin_shufflevector(packed, packed, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7,
                                       11, 15));
}

// One bit for each lane.
FASTBDR_INLINE uint64_t get_sign_bits(Codes codes) { return _mm512_movepi8_mask(__m512i(codes)); }

FASTBDR_INLINE uint64_t get_at_most_bits(UnsignedCodes codes, uint8_t limit) {
  return _mm512_cmple_epu8_mask(__m512i(codes), _mm512_set1_epi8(limit));
}

#else

FASTBDR_INLINE Floats multiply_subtract(Floats x, float scale, float offset) {
  return _mm256_fmsub_ps(x, splat<Floats>(scale), splat<Floats>(offset));
}

FASTBDR_INLINE Codes quantize(const Floats (&x)[kGroupVectors]) {
  const auto to_ints = [&](int i) { return __m256i(__builtin_convertvector(x[i], Vector<int>)); };
  const auto packed = Vector<int>(_mm256_packs_epi16(_mm256_packs_epi32(to_ints(0), to_ints(1)),
                                                     _mm256_packs_epi32(to_ints(2), to_ints(3))));
  return Codes(__builtin_shufflevector(packed, packed, 0, 4, 1, 5, 2, 6, 3, 7));
}

FASTBDR_INLINE uint64_t get_sign_bits(Codes codes) {
  return static_cast<uint32_t>(_mm256_movemask_epi8(__m256i(codes)));
}

FASTBDR_INLINE uint64_t get_at_most_bits(UnsignedCodes codes, uint8_t limit) {
  return get_sign_bits(codes <= limit);
}

#endif

// A closed range of codes.
struct CodeRange {
  int8_t low, high;

  FASTBDR_INLINE uint64_t get_membership_bits(Codes codes) const {
    return get_at_most_bits(UnsignedCodes(codes) - uint8_t(low), high - low);
  }
};

}  // namespace fastbdr::FASTBDR_TARGET
