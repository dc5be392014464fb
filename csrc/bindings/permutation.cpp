// The seeded permutation that shuffles an epoch.
#include "cpu/permutation.h"

#include <pybind11/numpy.h>

#include "bindings/module.h"
#include "bindings/torch_api.h"

namespace fastbdr {
namespace {

namespace py = pybind11;

// Returns `permutation[first::stride]`.
py::array_t<int64_t> compute_permutation(int64_t size, uint64_t seed, uint64_t epoch, int64_t first,
                                         int64_t stride) {
  if (size < 0 || size > PermutationParams::kMaxSize || first < 0 || stride < 1) {
    throw py::value_error(py::str("expected 0 <= size <= {}, first >= 0 and stride >= 1, got "
                                  "size={}, first={} and stride={}")
                              .format(PermutationParams::kMaxSize, size, first, stride));
  }
  py::array_t<int64_t> entries(first < size ? (size - first - 1) / stride + 1 : 0);
  const PermutationParams params = {
      size, seed, epoch, first, stride, entries.size(), entries.mutable_data()};
  TorchApi::initialize_thread();
  {
    const py::gil_scoped_release gil_release;
    FASTBDR_SELECT(write_permutation)(params);
  }
  return entries;
}

}  // namespace

void bind_permutation(py::module_& module) {
  module.def("compute_permutation", compute_permutation);
}

}  // namespace fastbdr
