#pragma once

#include <cuda_runtime.h>

namespace cub {

// Storage for `Count` values that, like shared memory, is never constructed.
template <class T, int Count>
struct SharedArray {
  alignas(T) unsigned char bytes[Count * sizeof(T)];
  T& operator[](unsigned index) { return reinterpret_cast<T*>(bytes)[index]; }
};

// The whole warp must take part.
template <int Width, class T>
T ShuffleDown(T value, int offset, int last_lane, unsigned) {
  __shared__ SharedArray<T, shim::kMaxThreads> values;
  values[threadIdx.x] = value;
  shim::sync_warp();
  if (int(threadIdx.x % Width) + offset <= last_lane) value = values[threadIdx.x + offset];
  shim::sync_warp();
  return value;
}

}  // namespace cub
