#include "cuda/backend.h"

#include "cuda/grid.cuh"
#include "cuda/kernels.h"

namespace fastbdr::cuda {
namespace {

__global__ void probe_kernel() {}

}  // namespace

const Backend backend = {.workspace_bytes = sizeof(Workspace),
                         .filter = filter,
                         .analyze = analyze,
                         .analyze_logits = analyze_logits,
                         .cross_entropy_forward = cross_entropy_forward,
                         .cross_entropy_backward = cross_entropy_backward,
                         .binary_cross_entropy = binary_cross_entropy,
                         .update_sample_table = update_sample_table,
                         .mask_invalid_targets = mask_invalid_targets,
                         .record_positions = record_positions};

std::vector<std::string> get_architectures() {
  std::vector<std::string> names;
  for (const int arch : {__CUDA_ARCH_LIST__}) names.push_back("sm_" + std::to_string(arch / 10));
  return names;
}

std::string get_unavailable_reason() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe_kernel);
  if (error != cudaSuccess) return cudaGetErrorString(error);
  if (get_device_attribute(cudaDevAttrCooperativeLaunch)) return "";
  return "it does not support cooperative launches";
}

}  // namespace fastbdr::cuda
