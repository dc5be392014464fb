// Runs an operation on the backend of an array's device.
#pragma once

#include <cstdlib>
#include <optional>
#include <vector>

#include "bindings/array.h"
#include "bindings/cuda_context.h"
#include "bindings/torch_api.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

namespace fastbdr {

inline const Backend& get_backend(const Array& array) {
#ifdef FASTBDR_WITH_EMULATOR
  // The test build, in which the CUDA kernels can run on host memory.
  static const bool is_emulating = std::getenv("FASTBDR_EMULATE_CUDA");
  if (is_emulating) return cuda::backend;
#endif
  if (array.device() == Array::kHost) return get_cpu_backend();
#ifdef FASTBDR_WITH_CUDA
  return cuda::backend;
#else
  throw py::value_error(std::string(array.name()) +
                        " is on a GPU, but this build has no CUDA kernels");
#endif
}

template <class Operation, class... Params>
void dispatch(Operation Backend::* operation, const Array& input, const Params&... params) {
  TorchApi::initialize_thread();
  const Backend& backend = get_backend(input);
  LaunchContext context;
  std::optional<CudaContext> cuda_context;
  if (input.device() != Array::kHost)
    context = cuda_context.emplace(input.device(), backend.workspace_bytes).get_launch_context();
#ifdef FASTBDR_WITH_EMULATOR
  std::vector<char> workspace(backend.workspace_bytes, '\xa5');
  context.workspace = workspace.data();
#endif

  // For a small input, reacquiring the GIL from a busy thread takes longer than the operation.
  constexpr int64_t kMaxSizeWithGil = 16384;
  std::optional<py::gil_scoped_release> gil_release;
  if (input.size() > kMaxSizeWithGil) gil_release.emplace();
  (backend.*operation)(params..., context);
}

}  // namespace fastbdr
