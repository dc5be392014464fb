// Vectorized and unrolled loads. Full memory bandwidth needs many wide requests in flight.
#pragma once

#include <cuda_runtime.h>

#include "common/portable.h"

namespace fastbdr::cuda {

// Consecutive values that one instruction loads or stores.
template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
  T values[N];

  __device__ static Pack load(const void* address) { return *static_cast<const Pack*>(address); }
};

template <class T>
__device__ bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % alignof(T) == 0;
}

// Calls `visit(i, load(i))` for i from `begin` to `end` in steps of `step`. `Unroll` loads are
// issued before the first is used. A branch would serialize them, so `load` is called past `end`
// too.
template <int Unroll, class Index, class Load, class Visit>
__device__ void for_each_loaded(Index begin, Index end, int step, Load load, Visit visit) {
#pragma unroll 1
  for (Index first = begin; first < end; first += Unroll * step) {
    decltype(load(first)) loaded[Unroll];
#pragma unroll
    for (int i = 0; i < Unroll; ++i) loaded[i] = load(first + i * step);
#pragma unroll
    for (int i = 0; i < Unroll; ++i) {
      if (first + i * step < end) visit(first + i * step, loaded[i]);
    }
  }
}

}  // namespace fastbdr::cuda
