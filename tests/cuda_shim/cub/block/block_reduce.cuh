// As in CUB, only thread 0's result is valid, and the storage needs a barrier before reuse.
#pragma once

#include <cub/util_ptx.cuh>

namespace cub {

template <class T, int Threads>
struct BlockReduce {
  using TempStorage = SharedArray<T, Threads>;
  TempStorage& storage;

  // A tree reduction, as with warp shuffles.
  template <class Combine>
  T Reduce(T value, Combine combine) {
    storage[threadIdx.x] = value;
    __syncthreads();
    std::memset(static_cast<void*>(&value), 0xa5, sizeof value);
    if (threadIdx.x != 0) return value;
    for (int step = 1; step < Threads; step *= 2) {
      for (int i = 0; i < Threads; i += 2 * step)
        storage[i] = combine(storage[i], storage[i + step]);
    }
    return storage[0];
  }
};

}  // namespace cub
