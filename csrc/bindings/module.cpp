#include "bindings/module.h"

#include <pybind11/stl.h>

#include "bindings/loss_options.h"
#include "bindings/torch_api.h"
#include "common/range_error.h"
#include "cpu/isa.h"
#include "cpu/threads.h"
#include "cuda/backend.h"

PYBIND11_MODULE(_native, module) {
  using namespace fastbdr;
  module.attr("version") = FASTBDR_VERSION;
  module.attr("available_isas") = get_available_isas();
  module.attr("isa") = get_available_isas()[get_active_isa()];
  module.def("load_openmp", load_openmp);
  module.def("get_thread_count", [] {
    TorchApi::initialize_thread();
    return get_thread_count();
  });
#ifdef FASTBDR_WITH_CUDA
  module.attr("cuda_architectures") = cuda::get_architectures();
  module.def("get_cuda_unavailable_reason", cuda::get_unavailable_reason);
#else
  module.attr("cuda_architectures") = pybind11::list();
  module.def("get_cuda_unavailable_reason", [] { return "this build has no CUDA kernels"; });
#endif
  module.attr("LOSS_ONLY") = int{kLossOnly};
  module.attr("SAVE_FOR_BACKWARD") = int{kSaveForBackward};
  module.attr("RETURN_STATS") = int{kReturnStats};
  module.attr("RANGE_ERROR_SIZE") = sizeof(RangeError) / sizeof(int64_t);
  module.def("raise_range_error", [](int64_t kind, int64_t value, int64_t limit) {
    RangeError{static_cast<RangeError::Kind>(kind), value, limit}.throw_if_set();
  });
  bind_permutation(module);
  bind_threshold(module);
  bind_cross_entropy(module);
  bind_binary_cross_entropy(module);
  bind_sample_table(module);
  bind_positions(module);
  bind_knn(module);
}
