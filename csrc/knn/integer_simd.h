// Integer SIMD operations that need intrinsics, because vector extensions cannot express them.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/simd.h"

namespace fastbdr::FASTBDR_TARGET {

using Ints = Vector<int32_t>;

// Adds to each lane of `sums` the dot product of the two int16 in that lane of `a` and of `b`.
FASTBDR_INLINE Ints add_dot_int16(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVX512F__)
  return sums + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return sums + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// As add_dot_int16, for four bytes per lane. `codes` is in [0, 127] and `b` in [−127, 127], so the
// sum of two products never saturates an int16, and all instruction sets give the same result.
FASTBDR_INLINE Ints add_dot_int8(Ints sums, Ints codes, Ints b) {
  using Shorts [[maybe_unused]] = Vector<int16_t>;
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(b)));
#elif defined(__AVX512F__)
  const Ints pairs = Ints(_mm512_maddubs_epi16(__m512i(codes), __m512i(b)));
  return add_dot_int16(sums, pairs, Ints(Shorts{} + 1));
#elif defined(__AVX2__)
  const Ints pairs = Ints(_mm256_maddubs_epi16(__m256i(codes), __m256i(b)));
  return add_dot_int16(sums, pairs, Ints(Shorts{} + 1));
#elif defined(__aarch64__)
  const int8x16_t x = int8x16_t(codes), y = int8x16_t(b);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
  return Ints(vpadalq_s16(int32x4_t(sums), pairs));
#else
  const Shorts even = Shorts(Vector<uint16_t>(b) << 8) >> 8, odd = Shorts(b) >> 8;
  sums = add_dot_int16(sums, Ints(Shorts(codes) & 0xff), Ints(even));
  return add_dot_int16(sums, Ints(Shorts(codes) >> 8), Ints(odd));
#endif
}

// Loads one value for each lane of V, and converts it to the lane type.
template <class V, class T>
FASTBDR_INLINE V load_converted(const T* source) {
  using Narrow = Vector<T, kWidth<V>>;
  using Wide = Vector<int32_t, kWidth<V>>;
  if constexpr (std::is_floating_point_v<T>) {
    return __builtin_convertvector(load_as<Narrow>(source), V);
  } else {
    // Without intrinsics, GCC widens integers one lane at a time.
    [[maybe_unused]] constexpr int kWideningFactor = sizeof(int32_t) / sizeof(T),
                                   kCount = kWidth<V>;
    const Narrow narrow = load_as<Narrow>(source);
#if defined(__AVX512F__)
    if constexpr (kCount == 16 && kWideningFactor == 4) {
      return __builtin_convertvector(Wide(_mm512_maskz_cvtepu8_epi32(-1, __m128i(narrow))), V);
    } else if constexpr (kCount == 16) {
      return __builtin_convertvector(Wide(_mm512_maskz_cvtepu16_epi32(-1, __m256i(narrow))), V);
    }
#endif
#if defined(__AVX2__)
    if constexpr (kCount == 8 && kWideningFactor == 4) {
      return __builtin_convertvector(Wide(_mm256_cvtepu8_epi32(_mm_loadu_si64(source))), V);
    } else if constexpr (kCount == 8) {
      return __builtin_convertvector(Wide(_mm256_cvtepu16_epi32(__m128i(narrow))), V);
    } else if constexpr (kCount == 4 && kWideningFactor == 4) {
      return __builtin_convertvector(Wide(_mm_cvtepu8_epi32(_mm_loadu_si32(source))), V);
    }
#endif
    return __builtin_convertvector(__builtin_convertvector(narrow, Wide), V);
  }
}

// Loads int8 values and sign-extends them to int16.
FASTBDR_INLINE Ints load_as_int16(const int8_t* source) {
  const auto bytes = load_as<Vector<int8_t, kLanes<int16_t>>>(source);
#if defined(__AVX512F__)
  return Ints(_mm512_cvtepi8_epi16(__m256i(bytes)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi16(__m128i(bytes)));
#else
  return Ints(__builtin_convertvector(bytes, Vector<int16_t>));
#endif
}

// Stores contiguously the lanes of `values` where a <= b, and returns their count. It may overwrite
// a full vector at `destination`.
FASTBDR_INLINE int compress_store_at_most(int32_t* destination, Ints values, Vector<float> a,
                                          Vector<float> b) {
#if defined(__AVX512F__)
  const __mmask16 mask = _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
  store(destination, Ints(_mm512_mask_compress_epi32(__m512i(values), mask, __m512i(values))));
  return __builtin_popcount(mask);
#else
#if defined(__AVX2__)
  unsigned mask = _mm256_movemask_ps(__m256(a <= b));
#elif defined(__SSE2__)
  unsigned mask = _mm_movemask_ps(__m128(a <= b));
#else
  unsigned mask = reduce_sum((a <= b) & (splat<Ints>(1) << iota<Ints>()));
#endif
  int count = 0;
  for (; mask; mask &= mask - 1) destination[count++] = values[__builtin_ctz(mask)];
  return count;
#endif
}

}  // namespace fastbdr::FASTBDR_TARGET
