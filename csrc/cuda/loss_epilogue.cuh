// What follows a loss kernel's last row: the reduced loss, and the sample table's commit. A single
// block runs it itself. After a larger grid it is a second kernel, so that no block waits.
#pragma once

#include "cuda/grid.cuh"
#include "cuda/sample_table.cuh"

namespace fastbdr::cuda {

// `totals` is this thread's share of the sums, and is read only in block 0.
template <class acc_t, class Params>
__device__ void run_epilogue(const Params& params, LossTotals totals) {
  if (blockIdx.x == 0) {
    totals = reduce_block(totals);  // Its barrier also orders a single block's claims and commits.
    // Each in its own warp, so that their latencies overlap.
    if (threadIdx.x == 0) params.template store_totals<acc_t>(totals);
    if (threadIdx.x == kBlockThreads - 1 && params.table)
      params.table.update_counters(params.stats);
  }
  if (params.table) commit_stats(params.table, params.stats);
}

// Call at the end of a loss kernel, with this thread's sums.
template <class acc_t, class Params>
__device__ void submit_totals(const Params& params, const LossTotals& totals,
                              Workspace* workspace) {
  if (gridDim.x == 1) return run_epilogue<acc_t>(params, totals);
  store_block_partial(totals, workspace->totals);
}

template <class acc_t, class Params>
__global__ void __launch_bounds__(kBlockThreads, 1)
    epilogue_kernel(const __grid_constant__ Params params, const Workspace* workspace,
                    int partial_count) {
  run_epilogue<acc_t>(params, load_partials<8>(workspace->totals, blockIdx.x ? 0 : partial_count));
}

// Call after launching a loss kernel with `loss_block_count` blocks.
template <class acc_t, class Params>
void launch_epilogue(const Params& params, int loss_block_count, const LaunchContext& context) {
  if (loss_block_count == 1) return;
  const int block_count = get_block_count(params.table.batch_size, kBlockThreads);
  launch_kernel(epilogue_kernel<acc_t, Params>, block_count, context, params,
                get_workspace(context), loss_block_count);
}

}  // namespace fastbdr::cuda
