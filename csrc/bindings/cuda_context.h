// The device, stream and workspace of one CUDA operation, all obtained from torch.
#pragma once

#include <pybind11/pybind11.h>

#include <utility>

#include "common/backend.h"

namespace fastbdr {

// Calls `cleanup(value)` on destruction.
struct ScopeGuard {
  pybind11::object value;
  pybind11::handle cleanup;

  ScopeGuard(pybind11::object guarded_value, pybind11::handle cleanup_function)
      : value(std::move(guarded_value)), cleanup(cleanup_function) {}
  ScopeGuard(const ScopeGuard&) = delete;

  ~ScopeGuard() {
    try {
      cleanup(value);
    } catch (pybind11::error_already_set& error) {
      error.discard_as_unraisable(__func__);
    }
  }
};

// For the current scope, makes `device` current and allocates a workspace on its current stream.
// Freeing that while a kernel runs is safe, since torch reuses a block only on the same stream.
class CudaContext {
 public:
  CudaContext(int device, int64_t workspace_bytes)
      : previous_device_(get_runtime().exchange_device(device), get_runtime().restore_device),
        stream_(get_runtime().get_current_stream(device)),
        workspace_(get_runtime().allocate(workspace_bytes, stream_), get_runtime().free) {}

  LaunchContext get_launch_context() const {
    return {to_pointer(stream_), to_pointer(workspace_.value)};
  }

 private:
  struct Runtime {
    pybind11::object functions =
        pybind11::module_::import("fastbdr._torch_compat").attr("get_cuda_runtime")();
    pybind11::object exchange_device = functions.attr("exchange_device");
    pybind11::object restore_device = functions.attr("restore_device");
    pybind11::object get_current_stream = functions.attr("get_current_stream");
    pybind11::object allocate = functions.attr("allocate");
    pybind11::object free = functions.attr("free");
  };

  static const Runtime& get_runtime() {
    static const Runtime* runtime = nullptr;  // guarded by the GIL, and never freed
    return runtime ? *runtime : *(runtime = new Runtime);
  }

  static void* to_pointer(const pybind11::object& address) {
    return reinterpret_cast<void*>(address.cast<uintptr_t>());
  }

  ScopeGuard previous_device_;
  pybind11::object stream_;
  ScopeGuard workspace_;
};

}  // namespace fastbdr
