#pragma once

#include <pybind11/pybind11.h>

namespace fastbdr {

void bind_permutation(pybind11::module_& module);
void bind_threshold(pybind11::module_& module);
void bind_cross_entropy(pybind11::module_& module);
void bind_binary_cross_entropy(pybind11::module_& module);
void bind_sample_table(pybind11::module_& module);
void bind_positions(pybind11::module_& module);
void bind_knn(pybind11::module_& module);

}  // namespace fastbdr
