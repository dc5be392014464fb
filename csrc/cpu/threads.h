// Parallel loops on torch's OpenMP runtime. Results do not depend on the thread count.
#pragma once

#include <array>
#include <cstdint>

#include "common/portable.h"

namespace fastbdr {

// Loads the OpenMP runtime at `path`, and returns whether that succeeded. The build links no
// runtime, so it needs no compiler support for OpenMP.
bool load_openmp(const char* path);

// The value of torch.set_num_threads or OMP_NUM_THREADS. It is 1 in a forked child, where the
// OpenMP workers no longer exist and a parallel region would deadlock.
int get_thread_count();

// The order in which each thread runs its iterations. A descending pass after an ascending one
// starts with the data that is still in the cache.
enum class Order { kAscending, kDescending };

FASTBDR_INLINE int64_t get_iteration(Order order, int64_t begin, int64_t end, int64_t step) {
  return order == Order::kAscending ? begin + step : end - 1 - step;
}

// A type-erased loop body and its iteration count.
struct ParallelLoop {
  int64_t iteration_count;
  Order order;
  const void* task;
  void (*invoke)(const void* task, int64_t i);
};

// Static schedule: each thread gets a contiguous range of iterations, the calling thread the first.
void run_parallel_loop(ParallelLoop loop);

// Calls `task(i)` for each i in [0, count). `task` must not throw.
template <class Task>
void parallel_for(int64_t count, const Task& task, Order order = Order::kAscending) {
  if (count > 1 && get_thread_count() > 1) {
    return run_parallel_loop({count, order, &task, [](const void* erased, int64_t i) {
                                (*static_cast<const Task*>(erased))(i);
                              }});
  }
  for (int64_t i = 0; i < count; ++i) task(get_iteration(order, 0, count, i));
}

// The range [0, size) split into chunks. The split does not depend on the thread count.
class ChunkedRange {
 public:
  static constexpr int kMaxChunks = 256;

  // `grain_size` is the minimum number of items that amortizes waking a thread.
  FASTBDR_INLINE ChunkedRange(int64_t size, int64_t grain_size)
      : size_(size), chunk_size_(grain_size), chunk_count_(size > 0) {
    if (size <= grain_size) return;
    chunk_size_ = grain_size * ceil_div(size, grain_size * kMaxChunks);
    chunk_count_ = ceil_div(size, chunk_size_);
  }

  FASTBDR_INLINE int64_t count() const { return chunk_count_; }
  FASTBDR_INLINE int64_t begin(int64_t chunk) const { return chunk * chunk_size_; }
  FASTBDR_INLINE int64_t end(int64_t chunk) const { return min(begin(chunk + 1), size_); }

 private:
  int64_t size_, chunk_size_, chunk_count_;
};

// Calls `task(begin, end)` for each chunk.
template <class Task>
void parallel_for_chunks(const ChunkedRange& chunks, const Task& task,
                         Order order = Order::kAscending) {
  parallel_for(chunks.count(), [&](int64_t i) { task(chunks.begin(i), chunks.end(i)); }, order);
}

// Merges the results of `task(i)` in the order of i, so the reduction is deterministic. `count` is
// at most ChunkedRange::kMaxChunks; if it is 0, the result is that of `task(0)`.
template <class Task>
auto parallel_reduce(int64_t count, const Task& task, Order order = Order::kAscending) {
  if (count <= 1) return task(0);

  std::array<decltype(task(0)), ChunkedRange::kMaxChunks> partials;
  parallel_for(count, [&](int64_t i) { partials[i] = task(i); }, order);
  for (int64_t i = 1; i < count; ++i) partials[0].merge(partials[i]);
  return partials[0];
}

// Merges the results of `task(begin, end)` for each chunk.
template <class Task>
auto parallel_reduce_chunks(const ChunkedRange& chunks, const Task& task,
                            Order order = Order::kAscending) {
  return parallel_reduce(
      chunks.count(), [&](int64_t i) { return task(chunks.begin(i), chunks.end(i)); }, order);
}

}  // namespace fastbdr
