// The sample table's operations that are not fused with a loss.
#include "cuda/kernels.h"
#include "cuda/sample_table.cuh"

namespace fastbdr::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads, 1)
    update_sample_table_kernel(const __grid_constant__ SampleTableParams params) {
  const SampleTableView& table = params.table;
  for_each_in_grid(table.batch_size, [&](int64_t row) {
    if (params.stats) claim_sample(table, row);
    params.weights[row] = visit_sample(table, row);
  });
  if (params.stats && gridDim.x == 1) {
    __syncthreads();
    commit_stats(table, params.stats);
  }
  if (blockIdx.x == 0 && threadIdx.x == kBlockThreads - 1) table.update_counters(params.stats);
}

__global__ void __launch_bounds__(kBlockThreads, 1)
    commit_stats_kernel(const __grid_constant__ SampleTableParams params) {
  commit_stats(params.table, params.stats);
}

__global__ void __launch_bounds__(kBlockThreads, 1)
    check_targets_kernel(const __grid_constant__ TargetCheckParams params) {
  check_targets(params);
}

}  // namespace

void update_sample_table(const SampleTableParams& params, const LaunchContext& context) {
  const int block_count = get_block_count(params.table.batch_size, kBlockThreads);
  launch_kernel(update_sample_table_kernel, block_count, context, params);
  if (params.stats && block_count > 1)
    launch_kernel(commit_stats_kernel, block_count, context, params);
}

void mask_invalid_targets(const TargetCheckParams& params, const LaunchContext& context) {
  launch_kernel(check_targets_kernel, get_block_count(params.size, kBlockThreads), context, params);
}

}  // namespace fastbdr::cuda
