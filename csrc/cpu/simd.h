// SIMD vectors of the native width of the instruction set being compiled. They are GCC and Clang
// vector extensions: arithmetic, comparisons and `?:` work lane by lane.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/portable.h"

namespace fastbdr::FASTBDR_TARGET {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorType {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>>
using Vector = typename VectorType<T, N>::type;

using Floats = Vector<float>;
using Doubles = Vector<double>;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
inline constexpr int kWidth = sizeof(V) / sizeof(LaneOf<V>);

// Signed integers with V's lanes. A comparison returns this type: −1 for true, 0 for false.
template <class V>
using IntsLike = Vector<std::conditional_t<sizeof(LaneOf<V>) == 8, int64_t, int32_t>, kWidth<V>>;

template <class V>
FASTBDR_INLINE V splat(LaneOf<V> x) {
  return x - V{};  // Unlike x + 0, x − 0 is always x, so the compiler removes the subtraction.
}

// 0, 1, 2, ...
template <class V>
FASTBDR_INLINE V iota() {
  return []<int... Lane>(std::integer_sequence<int, Lane...>) {
    return V{Lane...};
  }(std::make_integer_sequence<int, kWidth<V>>{});
}

template <class V>
FASTBDR_INLINE V load_as(const void* source) {
  V v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

template <class T>
FASTBDR_INLINE Vector<T> load(const T* source) {
  return load_as<Vector<T>>(source);
}

template <class V>
FASTBDR_INLINE void store(LaneOf<V>* destination, V v) {
  std::memcpy(destination, &v, sizeof v);
}

// Lane i of the result is lane `Source(i)` of `a` followed by `b`.
template <int Width, auto Source, class V>
FASTBDR_INLINE auto shuffle(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, Source(Lane)...);
  }(std::make_integer_sequence<int, Width>{});
}

template <int Offset>
constexpr int offset_lane(int lane) {
  return lane + Offset;
}
template <class V>
FASTBDR_INLINE auto low_half(V v) {
  return shuffle<kWidth<V> / 2, offset_lane<0>>(v, v);
}
template <class V>
FASTBDR_INLINE auto high_half(V v) {
  return shuffle<kWidth<V> / 2, offset_lane<kWidth<V> / 2>>(v, v);
}

// Horizontal reduction of all lanes.
template <class V, class Combine>
FASTBDR_INLINE LaneOf<V> reduce_lanes(V v, Combine combine) {
  if constexpr (kWidth<V> == 2) {
    return combine(v[0], v[1]);
  } else {
    return reduce_lanes(combine(low_half(v), high_half(v)), combine);
  }
}
template <class V>
FASTBDR_INLINE LaneOf<V> reduce_sum(V v) {
  return reduce_lanes(v, [](auto a, auto b) { return a + b; });
}
template <class V>
FASTBDR_INLINE LaneOf<V> reduce_max(V v) {
  return reduce_lanes(v, [](auto a, auto b) { return max(a, b); });
}
template <class V>
FASTBDR_INLINE LaneOf<V> reduce_min(V v) {
  return reduce_lanes(v, [](auto a, auto b) { return min(a, b); });
}

// Within each `Group` lanes: every other `Unit` lanes of one vector, then those of a second.
template <int Width, int Group, int Unit, int Parity>
constexpr int deinterleave_lane(int lane) {
  const int group_lane = lane % Group, half = Group / 2;
  const int source = group_lane < half ? 0 : Width;
  return source + lane - group_lane + (group_lane % half / Unit * 2 + Parity) * Unit + lane % Unit;
}

// Transposes the blocks of `Side` × `Side` units in `Side` rows that are `Unit` rows apart.
template <int Side, int Unit, class V>
FASTBDR_INLINE void transpose_units(V* rows) {
  constexpr int kLaneCount = kWidth<V>;
#pragma GCC unroll 2
  for (int stage = 1; stage < Side; stage *= 2) {
    V deinterleaved[Side];
#pragma GCC unroll 2
    for (int pair = 0; pair < Side / 2; ++pair) {
      const V a = rows[2 * pair * Unit], b = rows[(2 * pair + 1) * Unit];
      deinterleaved[pair] =
          shuffle<kLaneCount, deinterleave_lane<kLaneCount, Side * Unit, Unit, 0>>(a, b);
      deinterleaved[Side / 2 + pair] =
          shuffle<kLaneCount, deinterleave_lane<kLaneCount, Side * Unit, Unit, 1>>(a, b);
    }
#pragma GCC unroll 4
    for (int row = 0; row < Side; ++row) rows[row * Unit] = deinterleaved[row];
  }
}

// Transposes the square matrix whose rows are `rows[0]` to `rows[kWidth<V> - 1]`: first within
// 16-byte blocks and then the blocks, since processors have a cheap shuffle for each.
template <class V>
FASTBDR_INLINE void transpose(V* rows) {
  constexpr int kBlock = 16 / sizeof(LaneOf<V>), kBlocks = kWidth<V> / kBlock;
#pragma GCC unroll 4
  for (int block = 0; block < kBlocks; ++block) transpose_units<kBlock, 1>(rows + block * kBlock);
  if constexpr (kBlocks > 1) {
#pragma GCC unroll 4
    for (int row = 0; row < kBlock; ++row) transpose_units<kBlocks, kBlock>(rows + row);
  }
}

}  // namespace fastbdr::FASTBDR_TARGET

// GCC compiles the generic forms to a comparison and a blend, instead of one instruction.
#ifdef __AVX2__
namespace fastbdr {

template <>
FASTBDR_INLINE FASTBDR_TARGET::Floats max(FASTBDR_TARGET::Floats a, FASTBDR_TARGET::Floats b) {
#ifdef __AVX512F__
  return _mm512_maskz_max_ps(0xffff, a, b);
#else
  return _mm256_max_ps(a, b);
#endif
}

template <>
FASTBDR_INLINE FASTBDR_TARGET::Floats min(FASTBDR_TARGET::Floats a, FASTBDR_TARGET::Floats b) {
#ifdef __AVX512F__
  return _mm512_maskz_min_ps(0xffff, a, b);
#else
  return _mm256_min_ps(a, b);
#endif
}

}  // namespace fastbdr
#endif
