// Kernel launches and grid-wide reductions. The grid size depends only on the input size and the
// device, and reductions have a fixed order, so results are bitwise reproducible.
#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <cub/block/block_reduce.cuh>
#include <stdexcept>
#include <string>

#include "common/backend.h"

namespace fastbdr::cuda {

inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpSize = 32;
inline constexpr int kMaxBlocks = 8192;
inline constexpr int kMaxSumMaxBlocks = 1024;
// With no more blocks than threads, the partial results are reduced in one step.
inline constexpr int kMaxCooperativeBlocks = kBlockThreads;

// The minimum number of resident blocks per multiprocessor, for __launch_bounds__. Without it,
// ptxas spills registers to fit one more block. This is the largest value at which T has no spills.
template <class T>
inline constexpr int kResidentBlocks = sizeof(T) == sizeof(double) ? 1 : 4;

struct KeptCount {
  int64_t value = 0;
  __device__ void merge(const KeptCount& other) { value += other.value; }
};

// What the second pass of `analyze` sums. The pivots of `loss` and `error` come from the mean loss.
struct AnalysisSums {
  ShiftedSums tail, loss, error;

  __device__ void merge(const AnalysisSums& other) {
    tail.merge(other.tail);
    loss.merge(other.loss);
    error.merge(other.error);
  }
};

// Uninitialized memory for one operation, with each block's partial result of each reduction.
struct Workspace {
  LossTotals totals[kMaxBlocks];
  SumMaxStats sum_max[kMaxSumMaxBlocks];
  ShiftedSums tail_sums[kMaxCooperativeBlocks];
  AnalysisSums analysis_sums[kMaxCooperativeBlocks];
  KeptCount kept_count[kMaxCooperativeBlocks];
};

inline Workspace* get_workspace(const LaunchContext& context) {
  return static_cast<Workspace*>(context.workspace);
}

inline void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
  }
}

inline int get_block_count(int64_t item_count, int64_t items_per_block,
                           int max_block_count = kMaxBlocks) {
  return static_cast<int>(
      min(max(ceil_div(item_count, items_per_block), int64_t{1}), int64_t{max_block_count}));
}

inline int get_device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

struct Grid {
  int block_count;
  bool cooperative = false;  // all blocks are co-resident, so they may call `sync_grid`
};

template <class... Parameters, class... Arguments>
cudaError_t try_launch_kernel(void (*kernel)(Parameters...), Grid grid,
                              const LaunchContext& context, const Arguments&... arguments) {
  cudaLaunchAttribute cooperative = {};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid.block_count);
  config.blockDim = dim3(kBlockThreads);
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &cooperative;
  config.numAttrs = grid.cooperative && grid.block_count > 1;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), int block_count, const LaunchContext& context,
                   const Arguments&... arguments) {
  check_cuda(try_launch_kernel(kernel, {block_count}, context, arguments...));
}

// A grid-stride loop that calls `visit(i)` for each i from 0 to `count`.
template <class Visit>
__device__ void for_each_in_grid(int64_t count, Visit visit) {
  const int64_t thread_count = int64_t{gridDim.x} * kBlockThreads;
#pragma unroll 1
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < count; i += thread_count)
    visit(i);
}

struct Merge {
  template <class T>
  __device__ T operator()(T a, const T& b) const {
    a.merge(b);
    return a;
  }
};

// The result is valid in thread 0.
template <class T>
__device__ T reduce_block(const T& value) {
  using Reduce = cub::BlockReduce<T, kBlockThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const T total = Reduce(storage).Reduce(value, Merge{});
  __syncthreads();  // The next call reuses the storage.
  return total;
}

// Thread 0's value, in every thread. A barrier must come between two calls for one type.
template <class T>
__device__ T broadcast(const T& value) {
  __shared__ __align__(alignof(T)) unsigned char bytes[sizeof(T)];
  T& shared = *reinterpret_cast<T*>(bytes);
  if (threadIdx.x == 0) shared = value;
  __syncthreads();
  return shared;
}

// Reduces `value` over the block, and stores the result in the block's entry of `partials`.
template <class T>
__device__ void store_block_partial(const T& value, T* partials) {
  const T total = reduce_block(value);
  if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

// This thread's strided reduction of the first `count` partials.
template <int Unroll = 1, class T>
__device__ T load_partials(const T* partials, int count) {
  T partial;
#pragma unroll Unroll
  for (int part = threadIdx.x; part < count; part += kBlockThreads) partial.merge(partials[part]);
  return partial;
}

// The reduction of the first `count` partials, valid in every thread.
template <class T>
__device__ T reduce_partials(const T* partials, int count) {
  return broadcast(reduce_block(load_partials(partials, count)));
}

inline __device__ void sync_grid() {
  if (gridDim.x == 1) return __syncthreads();
  cooperative_groups::this_grid().sync();
}

// A reduction over a cooperative grid, valid in every thread.
template <class T>
__device__ T reduce_grid(T value, T* partials) {
  // Both levels share one copy of the code, since instruction fetch dominates the run time.
#pragma unroll 1
  for (int level = gridDim.x > 1;; --level) {
    value = reduce_block(value);
    if (level == 0) return broadcast(value);
    if (threadIdx.x == 0) partials[blockIdx.x] = value;
    sync_grid();
    value = load_partials(partials, gridDim.x);
  }
}

}  // namespace fastbdr::cuda
