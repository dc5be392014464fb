// A CPU emulation of the CUDA runtime API that csrc/cuda uses.
#pragma once

#include <math.h>

#include <cstring>
#include <utility>

#include "scheduler.h"

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time and share one copy, which holds the previous block's values. Unlike on a
// GPU, it does not persist across a grid barrier.
#define __shared__ static thread_local
#define __CUDA_ARCH_LIST__ 0

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline void __syncthreads() { shim::sync_block(); }

// Fibers switch only at barriers, so these need no locking.
template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}
inline int atomicOr(int* address, int value) { return std::exchange(*address, *address | value); }
inline int atomicMax(int* address, int value) {
  return std::exchange(*address, value > *address ? value : *address);
}
template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorCooperativeLaunchTooLarge };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

enum cudaDeviceAttr { cudaDevAttrCooperativeLaunch, cudaDevAttrMultiProcessorCount };

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrCooperativeLaunch ? 1 : shim::kMultiprocessors;
  return cudaSuccess;
}

enum cudaLaunchAttributeID { cudaLaunchAttributeCooperative };

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  if (config->gridDim.x == 0 || config->blockDim.x > shim::kMaxThreads)
    return cudaErrorInvalidConfiguration;
  const bool cooperative = config->numAttrs && config->attrs->val.cooperative;
  if (cooperative && config->gridDim.x > shim::kMaxResidentBlocks)
    return cudaErrorCooperativeLaunchTooLarge;
  shim::run_grid(config->gridDim, config->blockDim, cooperative, [&] { kernel(arguments...); });
  return cudaSuccess;
}
