#pragma once

#include <cub/util_ptx.cuh>

namespace cub {

template <class T, int Threads>
struct BlockScan {
  using TempStorage = SharedArray<T, Threads>;
  TempStorage& storage;

  void ExclusiveSum(T value, T& before, T& total) {
    storage[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int i = 1; i < Threads; ++i) storage[i] += storage[i - 1];
    }
    __syncthreads();
    before = threadIdx.x ? storage[threadIdx.x - 1] : 0;
    total = storage[Threads - 1];
  }
};

}  // namespace cub
