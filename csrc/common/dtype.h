// The floating-point types that the kernels read and write.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "common/portable.h"

namespace fastbdr {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kBool, kInt32, kInt64, kUInt8 };

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The accumulation type for values stored as T.
template <class T>
using acc_type = std::conditional_t<std::is_same_v<T, double>, double, float>;

FASTBDR_INLINE DType get_acc_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

// Calls `function` with a value of the C++ type of the floating-point `dtype`.
template <class Function>
auto dispatch_float_type(DType dtype, Function function) {
  if (dtype == DType::kFloat16) return function(Half{});
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  if (dtype == DType::kFloat32) return function(float{});
  return function(double{});
}

FASTBDR_INLINE float widen(float x) { return x; }
FASTBDR_INLINE double widen(double x) { return x; }
FASTBDR_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

FASTBDR_INLINE float widen(Half x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t rebias = magnitude >= 0x7c00 ? 224u << 23 : 112u << 23;
  const float subnormal = static_cast<float>(magnitude) * 0x1p-24f;
  const uint32_t bits =
      magnitude < 0x400 ? bit_cast<uint32_t>(subnormal) : (magnitude << 13) + rebias;
  return bit_cast<float>(bits | (x.bits & 0x8000u) << 16);
#endif
}

// The nearest bfloat16, ties to even, in the low half of `Bits`: a uint32_t or a vector of them.
template <class Bits, class V>
FASTBDR_INLINE Bits round_to_bfloat16(V x) {
  const Bits bits = bit_cast<Bits>(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}

FASTBDR_INLINE uint16_t round_to_half(float x) {
#ifdef __CUDA_ARCH__
  return __half_as_ushort(__float2half_rn(x));
#else
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
  const uint32_t bits = bit_cast<uint32_t>(x) & 0x7fffffff;
  const float magnitude = bit_cast<float>(bits);
  if (!(magnitude < 65520.0f)) return sign | (x == x ? 0x7c00 : 0x7e00);
  // The ULP of 0.5f equals that of a subnormal half, so the addition does the rounding.
  if (magnitude < 0x1p-14f) return sign | (bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff);
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
#endif
}

template <class T>
FASTBDR_INLINE T narrow(acc_type<T> x) {
  if constexpr (std::is_same_v<T, Half>) {
    return {round_to_half(x)};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#ifdef __CUDA_ARCH__
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
    return {static_cast<uint16_t>(round_to_bfloat16<uint32_t>(x))};
#endif
  } else {
    return x;
  }
}

}  // namespace fastbdr
