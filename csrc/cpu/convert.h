// Widening loads and narrowing stores. They use intrinsics where GCC would convert lane by lane.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/dtype.h"
#include "cpu/simd.h"

namespace fastbdr::FASTBDR_TARGET {

using Shorts = Vector<uint16_t, kLanes<float>>;

// The all-ones masks below compile to nothing; GCC 12 warns about the unmasked intrinsics.

FASTBDR_INLINE Doubles to_doubles(Vector<float, kLanes<double>> x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, x);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(x);
#else
  return __builtin_convertvector(x, Doubles);
#endif
}

// The number of double vectors that one vector of acc_t widens to.
template <class acc_t>
inline constexpr int kParts = sizeof(double) / sizeof(acc_t);

FASTBDR_INLINE Doubles widen_part(Floats x, int part) {
  return to_doubles(part == 0 ? low_half(x) : high_half(x));
}
FASTBDR_INLINE Doubles widen_part(Doubles x, int) { return x; }

FASTBDR_INLINE Doubles load_doubles(const float* source) {
  return to_doubles(load_as<Vector<float, kLanes<double>>>(source));
}
FASTBDR_INLINE Doubles load_doubles(const double* source) { return load(source); }

FASTBDR_INLINE Floats load_widened(const float* source) { return load(source); }
FASTBDR_INLINE Doubles load_widened(const double* source) { return load(source); }

FASTBDR_INLINE Floats load_widened(const BFloat16* source) {
#if defined(__AVX512F__)
  const auto words = _mm512_maskz_cvtepu16_epi32(0xffff, load_as<__m256i>(source));
#elif defined(__AVX2__)
  const auto words = _mm256_cvtepu16_epi32(load_as<__m128i>(source));
#else
  const auto words = __builtin_convertvector(load_as<Shorts>(source), Vector<uint32_t>);
#endif
  return bit_cast<Floats>(bit_cast<Vector<uint32_t>>(words) << 16);
}

FASTBDR_INLINE Floats load_widened(const Half* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(source));
#elif defined(__aarch64__)
  return __builtin_convertvector(load_as<Vector<__fp16, 4>>(source), Floats);
#else
  return Floats{widen(source[0]), widen(source[1]), widen(source[2]), widen(source[3])};
#endif
}

FASTBDR_INLINE void store_narrowed(float* destination, Floats x) { store(destination, x); }
FASTBDR_INLINE void store_narrowed(double* destination, Doubles x) { store(destination, x); }

FASTBDR_INLINE void store_narrowed(BFloat16* destination, Floats x) {
  const Shorts bits = __builtin_convertvector(round_to_bfloat16<Vector<uint32_t>>(x), Shorts);
  std::memcpy(destination, &bits, sizeof bits);
}

FASTBDR_INLINE void store_narrowed(Half* destination, Floats x) {
#if defined(__AVX512F__)
  const auto bits = _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  const auto bits = _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  const auto bits = __builtin_convertvector(x, Vector<__fp16, 4>);
#else
  const Shorts bits = {round_to_half(x[0]), round_to_half(x[1]), round_to_half(x[2]),
                       round_to_half(x[3])};
#endif
  std::memcpy(destination, &bits, sizeof bits);
}

#if defined(__AVX2__)
FASTBDR_INLINE __m256i make_word_mask(int64_t bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
#endif

// memcpy for less than a vector. AVX-512 can do that without a call, and AVX2 for whole words.
template <class T>
FASTBDR_INLINE void load_partial(T* vector, const T* source, int64_t bytes) {
#if defined(__AVX512F__)
  _mm512_storeu_si512(vector, _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, bytes), source));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) >= sizeof(int)) {
    const __m256i words =
        _mm256_maskload_epi32(reinterpret_cast<const int*>(source), make_word_mask(bytes));
    return _mm256_storeu_si256(reinterpret_cast<__m256i*>(vector), words);
  }
#endif
  std::memset(vector, 0, kVectorBytes);
  std::memcpy(vector, source, bytes);
#endif
}
template <class T>
FASTBDR_INLINE void store_partial(T* destination, const T* vector, int64_t bytes) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(destination, _bzhi_u64(~0ull, bytes), _mm512_loadu_si512(vector));
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) >= sizeof(int)) {
    return _mm256_maskstore_epi32(reinterpret_cast<int*>(destination), make_word_mask(bytes),
                                  load_as<__m256i>(vector));
  }
#endif
  std::memcpy(destination, vector, bytes);
#endif
}

// The first `count` lanes, with zeros after them; no other memory is touched.
template <class T>
FASTBDR_INLINE auto load_widened(const T* source, int64_t count) {
  constexpr int kLaneCount = kLanes<acc_type<T>>;
  if (count >= kLaneCount) [[likely]]
    return load_widened(source);
  T lanes[kLanes<T>];
  load_partial(lanes, source, count * sizeof(T));
  return load_widened(lanes);
}

template <class T, class V>
FASTBDR_INLINE void store_narrowed(T* destination, V x, int64_t count) {
  if (count >= kWidth<V>) [[likely]]
    return store_narrowed(destination, x);
  T lanes[kLanes<T>] = {};
  store_narrowed(lanes, x);
  store_partial(destination, lanes, count * sizeof(T));
}

}  // namespace fastbdr::FASTBDR_TARGET
