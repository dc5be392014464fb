// Records a batch's positions; see common/positions.h.
#include "cuda/kernels.h"
#include "cuda/pack.cuh"
#include "cuda/thread_group.cuh"

namespace fastbdr::cuda {
namespace {

// This thread's share of a part.
__device__ PositionSummary summarize_part(const PositionParams& params, PositionParams::Part part) {
  struct Position {
    float loss, gap;
    bool has_target;
  };
  const auto load = [&](int64_t position) {
    const int64_t row = part.first_row + min(position, part.end - 1);
    return Position{params.stats.loss[row], params.stats.top2_gap[row],
                    params.has_target(part.segment, row)};
  };
  PositionSummary summary;
  const auto visit = [&](int64_t position, Position loaded) {
    if (loaded.has_target) summary.add(loaded.loss, loaded.gap, position);
  };
  for_each_loaded<8>(part.begin + threadIdx.x, part.end, kBlockThreads, load, visit);
  return summary;
}

// One block for each part of each sample.
__global__ void __launch_bounds__(kBlockThreads, 1)
    summarize_positions_kernel(const __grid_constant__ PositionParams params) {
  const auto add = [](int64_t* counter, int64_t value) {
    atomicAdd(reinterpret_cast<unsigned long long*>(counter),
              static_cast<unsigned long long>(value));
  };
  const int part_count = static_cast<int>(params.part_count);
  for (int64_t task = blockIdx.x; task < params.batch_size * part_count; task += gridDim.x) {
    const int rank = static_cast<int>(task % part_count) * kBlockThreads + threadIdx.x;
    params.count_positions(task / part_count, rank, part_count * kBlockThreads, add);
    const PositionSummary summary =
        ThreadGroup{kBlockThreads}.reduce(summarize_part(params, params.get_part(task)));
    if (threadIdx.x == 0) params.partials[task] = summary;
  }
}

struct SampleSummary {
  PositionSummary positions;
  int later_count = 0;  // of the batch's later entries for the same sample

  __device__ void merge(const SampleSummary& other) {
    positions.merge(other.positions);
    later_count += other.later_count;
  }
};

// One warp for each sample. Of several entries for one sample, the last is stored.
__global__ void __launch_bounds__(kBlockThreads, 1)
    store_positions_kernel(const __grid_constant__ PositionParams params) {
  const ThreadGroup warp = {kWarpSize};
  const int lane = warp.get_rank();
  warp.for_each_row(params.batch_size, [&](int64_t segment, bool is_active) {
    SampleSummary summary;
    if (is_active) summary.positions = params.merge_parts(segment, lane, kWarpSize);
    for (int64_t later = segment + 1 + lane; later < params.batch_size; later += kWarpSize)
      summary.later_count += params.index[later] == params.index[segment];
    summary = warp.reduce(summary);
    if (is_active && lane == 0)
      params.finish_sample(segment, summary.positions, summary.later_count == 0);
  });
}

}  // namespace

void record_positions(const PositionParams& params, const LaunchContext& context) {
  const int64_t task_count = params.batch_size * params.part_count;
  launch_kernel(summarize_positions_kernel, get_block_count(task_count, 1), context, params);
  launch_kernel(store_positions_kernel,
                get_block_count(params.batch_size, kBlockThreads / kWarpSize), context, params);
}

}  // namespace fastbdr::cuda
