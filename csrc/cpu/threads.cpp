#include "cpu/threads.h"

#include <dlfcn.h>
#include <pthread.h>

namespace fastbdr {
namespace {

// GCC's, LLVM's and Intel's runtimes all export these functions.
struct OpenMpRuntime {
  void (*parallel)(void (*function)(void*), void* data, unsigned thread_count, unsigned flags);
  int (*get_max_threads)();
  int (*get_num_threads)();
  int (*get_thread_num)();
};

OpenMpRuntime runtime = {};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { runtime = {}; });

template <class Function>
bool load_symbol(void* library, const char* name, Function& function) {
  return (function = reinterpret_cast<Function>(dlsym(library, name))) != nullptr;
}

}  // namespace

bool load_openmp(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  OpenMpRuntime found;
  if (!library || !load_symbol(library, "GOMP_parallel", found.parallel) ||
      !load_symbol(library, "omp_get_max_threads", found.get_max_threads) ||
      !load_symbol(library, "omp_get_num_threads", found.get_num_threads) ||
      !load_symbol(library, "omp_get_thread_num", found.get_thread_num)) {
    return false;
  }
  runtime = found;
  return true;
}

int get_thread_count() { return runtime.parallel ? runtime.get_max_threads() : 1; }

void run_parallel_loop(ParallelLoop loop) {
  const auto run_thread = [](void* data) {
    const ParallelLoop& shared = *static_cast<ParallelLoop*>(data);
    const auto get_begin = [&](int64_t thread) {
      return ceil_div(thread * shared.iteration_count, int64_t{runtime.get_num_threads()});
    };
    const int thread = runtime.get_thread_num();
    const int64_t begin = get_begin(thread), end = get_begin(thread + 1);
    for (int64_t step = 0; step < end - begin; ++step)
      shared.invoke(shared.task, get_iteration(shared.order, begin, end, step));
  };
  runtime.parallel(run_thread, &loop, /*thread_count=*/0, /*flags=*/0);
}

}  // namespace fastbdr
