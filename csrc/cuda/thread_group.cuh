// The mapping of rows to threads in the loss kernels.
#pragma once

#include <cub/util_ptx.cuh>

#include "cuda/grid.cuh"

namespace fastbdr::cuda {

// The consecutive threads that share a row.
struct ThreadGroup {
  int size = 1;  // a power of two, at most kBlockThreads

  // A small group spends less on each row's reduction. A larger one has coalesced loads, and keeps
  // the GPU busy if there are few rows. `load_count` is the number of loads that cover a row.
  static ThreadGroup select(int64_t row_count, int64_t load_count) {
    constexpr int kMinCoalescedSize = 4, kMinThreadCount = 1 << 17;
    constexpr int kMaxLoadCount = 16;
    int size = 1;
    const auto get_max_load_count = [&] {
      return size < kMinCoalescedSize || row_count * size < kMinThreadCount ? 4 : kMaxLoadCount;
    };
    while (size < kBlockThreads && load_count > size * get_max_load_count()) size *= 2;
    return {size};
  }

  // Once the GPU is full, a block takes several short rows in turn, to amortize its epilogue.
  int count_blocks(int64_t row_count, int64_t load_count) const {
    constexpr int kLoadsPerBlock = 16 * kBlockThreads;
    constexpr int kFullBlockCount = 1024;
    const int busy_block_count = get_block_count(row_count * load_count, kLoadsPerBlock);
    return get_block_count(row_count, kBlockThreads / size, max(busy_block_count, kFullBlockCount));
  }

  __device__ int get_rank() const { return threadIdx.x & (size - 1); }

  // A grid-stride loop that calls `visit(row, is_active)` equally often in all threads of a block,
  // so that it may call `reduce`. `is_active` is false past the last row.
  template <class Visit>
  __device__ void for_each_row(int64_t row_count, Visit visit) const {
    const int shift = __ffs(size) - 1, group_count = kBlockThreads >> shift;
    for (int64_t first = blockIdx.x * group_count; first < row_count;
         first += gridDim.x * group_count) {
      const int64_t row = first + (threadIdx.x >> shift);
      visit(row, row < row_count);
    }
  }

  // Call with the whole block. The result is valid in rank 0 of each group.
  template <class T>
  __device__ T reduce(T value) const {
#pragma unroll 1
    for (int offset = 1; offset < min(size, kWarpSize); offset *= 2)
      value.merge(cub::ShuffleDown<kWarpSize>(value, offset, kWarpSize - 1, ~0u));
    if (size <= kWarpSize) return value;

    __shared__ __align__(alignof(T)) unsigned char bytes[kBlockThreads / kWarpSize * sizeof(T)];
    T* warp_total = reinterpret_cast<T*>(bytes) + threadIdx.x / kWarpSize;
    if (threadIdx.x % kWarpSize == 0) *warp_total = value;
    __syncthreads();
#pragma unroll 1
    for (int i = 1; get_rank() == 0 && i < size / kWarpSize; ++i) value.merge(warp_total[i]);
    __syncthreads();  // The next row reuses the shared memory.
    return value;
  }
};

}  // namespace fastbdr::cuda
