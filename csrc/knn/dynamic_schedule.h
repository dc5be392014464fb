// A dynamically scheduled parallel loop, for tasks that are uneven, may throw or are interrupted.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>

#include "cpu/threads.h"

namespace fastbdr::knn {

// Called on the caller's thread every kInterruptCheckInterval. It throws to cancel the loop.
using InterruptCheck = void (*)();
inline constexpr std::chrono::milliseconds kInterruptCheckInterval{100};

// Calls `task(begin, end)` on chunks of [0, size), each of at most `chunk_size` items.
template <class Task>
void parallel_for_dynamic(int64_t size, int64_t chunk_size, InterruptCheck check_interrupt,
                          const Task& task) {
  if (size <= chunk_size) return size > 0 ? task(0, size) : void();

  using Clock = std::chrono::steady_clock;
  std::atomic<int64_t> next_begin = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr first_error;
  const int64_t worker_count = std::min<int64_t>(get_thread_count(), ceil_div(size, chunk_size));
  parallel_for(worker_count, [&](int64_t worker) {
    try {
      auto last_check = Clock::now();
      for (int64_t begin; !has_failed && (begin = next_begin.fetch_add(chunk_size)) < size;) {
        task(begin, std::min(begin + chunk_size, size));
        if (worker == 0 && Clock::now() - last_check > kInterruptCheckInterval) {
          check_interrupt();
          last_check = Clock::now();
        }
      }
    } catch (...) {
      if (!has_failed.exchange(true)) first_error = std::current_exception();
    }
  });
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace fastbdr::knn
