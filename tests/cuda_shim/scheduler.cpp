#include "scheduler.h"

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>
#include <vector>

namespace shim {
namespace {

constexpr size_t kStackBytes = 32 << 10;

struct Fiber {
  ucontext_t context;
  std::vector<char> stack;
};

struct Scheduler {
  std::map<unsigned, std::array<Fiber, kMaxThreads>> fibers;  // of each block that is resident
  Fiber* running = nullptr;
  std::vector<unsigned> ready, at_block_barrier, at_warp_barrier[kMaxThreads / kWarpSize];
  unsigned finished = 0, at_grid_barrier = 0;
  const std::function<void()>* kernel = nullptr;
  ucontext_t context;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  std::minstd_rand random{1};
};
thread_local Scheduler scheduler;

// AddressSanitizer must be notified of each stack switch.
void switch_to(ucontext_t& from, ucontext_t& to, const void* stack, size_t stack_bytes) {
  void* state;
  __sanitizer_start_switch_fiber(&state, stack, stack_bytes);
  swapcontext(&from, &to);
  __sanitizer_finish_switch_fiber(state, nullptr, nullptr);
}

void yield() {
  switch_to(scheduler.running->context, scheduler.context, scheduler.stack, scheduler.stack_bytes);
}

// A fiber never returns: it is reused for the same thread index in every later block.
void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) {
    (*scheduler.kernel)();
    ++scheduler.finished;
    yield();
  }
}

void resume(Fiber& fiber) {
  if (fiber.stack.empty()) {
    fiber.stack.resize(kStackBytes);
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack.data(), .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&fiber.context, fiber_main, 0);
    // Otherwise AddressSanitizer forgets the stack's red zones at every switch to it.
    fiber.context.uc_stack = {};
  }
  scheduler.running = &fiber;
  switch_to(scheduler.context, fiber.context, fiber.stack.data(), kStackBytes);
}

std::vector<unsigned> make_random_order(unsigned size) {
  std::vector<unsigned> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, scheduler.random);
  return order;
}

void wait_at(std::vector<unsigned>& barrier, unsigned expected) {
  barrier.push_back(threadIdx.x);
  if (barrier.size() == expected) {
    std::ranges::shuffle(barrier, scheduler.random);
    scheduler.ready.insert(scheduler.ready.end(), barrier.begin(), barrier.end());
    barrier.clear();
  }
  yield();
}

void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, message);
  std::abort();
}

// Runs the block until it finishes or reaches a grid barrier, and returns whether it finished.
bool run_block(std::array<Fiber, kMaxThreads>& fibers) {
  scheduler.finished = scheduler.at_grid_barrier = 0;
  for (scheduler.ready = make_random_order(blockDim.x); !scheduler.ready.empty();) {
    threadIdx = scheduler.ready.back();
    scheduler.ready.pop_back();
    resume(fibers[threadIdx.x]);
  }
  require(scheduler.finished == blockDim.x || scheduler.at_grid_barrier == blockDim.x,
          "some threads wait at a barrier that others skipped");
  return scheduler.finished;
}

}  // namespace

void run_grid(dim3 blocks, dim3 threads, bool cooperative, const std::function<void()>& kernel) {
  gridDim = blocks;
  blockDim = threads;
  scheduler.kernel = &kernel;
  for (unsigned finished = 0; finished < blocks.x;) {
    for (const unsigned block : make_random_order(blocks.x)) {
      blockIdx = block;
      const bool ended = run_block(scheduler.fibers[cooperative ? block : 0]);
      require(ended || cooperative, "only a cooperative launch may use a grid barrier");
      finished += ended;
    }
    require(finished % blocks.x == 0, "some blocks wait at a barrier that others skipped");
  }
}

void sync_grid() { ++scheduler.at_grid_barrier, yield(); }
void sync_block() { wait_at(scheduler.at_block_barrier, blockDim.x); }
void sync_warp() { wait_at(scheduler.at_warp_barrier[threadIdx.x / kWarpSize], kWarpSize); }

}  // namespace shim
