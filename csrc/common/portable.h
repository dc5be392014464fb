// Macros and helpers for code that is compiled for every CPU instruction set and for CUDA.
#pragma once

#include <cstdint>
#include <limits>

// Always inlined, so that a copy compiled for AVX-512 is never the one that the linker keeps.
#ifdef __CUDACC__
#define FASTBDR_INLINE __host__ __device__ __forceinline__
#else
#define FASTBDR_INLINE inline __attribute__((always_inline))
#endif

namespace fastbdr {

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

// For scalars and SIMD vectors. Like x86's maxps and minps, they return `b` if either is NaN.
template <class V>
FASTBDR_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
FASTBDR_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
FASTBDR_INLINE auto is_finite(V x) {
  return x - x == 0;
}

FASTBDR_INLINE constexpr int64_t ceil_div(int64_t dividend, int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

template <class To, class From>
FASTBDR_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace fastbdr
