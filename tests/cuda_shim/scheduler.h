// Runs a CUDA grid on one CPU thread. Blocks run in random order, and their threads are fibers.
// Each fiber runs until its next barrier, which is the schedule most likely to expose a missing
// barrier.
#pragma once

#include <functional>

struct dim3 {
  unsigned x;
  constexpr dim3(unsigned size = 1) : x(size) {}
};

inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

inline constexpr unsigned kWarpSize = 32;
inline constexpr unsigned kMaxThreads = 1024;
inline constexpr unsigned kMultiprocessors = 4;
// Too few for all multiprocessors, as in a green context.
inline constexpr unsigned kMaxResidentBlocks = 5;

void run_grid(dim3 blocks, dim3 threads, bool cooperative, const std::function<void()>& kernel);

// These abort the process if a thread never reaches the barrier.
void sync_grid();
void sync_block();
void sync_warp();

}  // namespace shim
