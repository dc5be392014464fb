#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/module.h"
#include "knn/checks.h"
#include "knn/search.h"

namespace py = pybind11;

namespace fastbdr::knn {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

template <class T>
std::span<const T> to_span(const Array<T>& array) {
  const std::uintptr_t offset = std::uintptr_t(array.data()) % alignof(T);
  check_argument(offset == 0, "arrays must be aligned to ", alignof(T), " bytes, got an offset of ",
                 offset);
  return {array.data(), size_t(array.size())};
}

std::vector<int32_t> to_vector(const Array<int32_t>& array) {
  return {to_span(array).begin(), to_span(array).end()};
}

Array<int32_t> to_array(const std::vector<int32_t>& values) {
  return Array<int32_t>(values.size(), values.data());
}

py::dict to_dict(const ClusterAssignments& assignments) {
  return py::dict(py::arg("cluster_ids") = to_array(assignments.cluster_ids),
                  py::arg("coarse_cluster_ids") = to_array(assignments.coarse_cluster_ids));
}

// Returns nothing unless `object` is an array that the kernels can read without conversion.
std::optional<MatrixView> try_view_matrix(py::handle object, int dimensions) {
  if (!py::isinstance<py::array>(object)) return {};
  const auto array = py::reinterpret_borrow<py::array>(object);
  if (array.ndim() != 2 || array.shape(0) == 0 || array.shape(1) != dimensions ||
      !(array.flags() & py::array::c_style)) {
    return {};
  }
  const py::dtype type = array.dtype();
  const char code = type.byteorder() == '=' || type.byteorder() == '|' ? type.char_() : 0;
  if (code != 'f' && code != 'd' && code != 'B') return {};
  if (std::uintptr_t(array.data()) % type.itemsize()) return {};
  const DType dtype = code == 'f' ? DType::kFloat32 : code == 'd' ? DType::kFloat64 : DType::kUInt8;
  return MatrixView{array.data(), dtype, array.shape(0), dimensions};
}

void check_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

auto call_without_gil(auto function) {
  py::gil_scoped_release release;
  return function();
}

Projection make_projection(const Array<double>& mean, float scale, const Array<float>& components,
                           const std::string& metric) {
  check_argument(metric == "euclidean" || metric == "cosine",
                 "metric must be 'euclidean' or 'cosine', got '", metric, "'");
  return {to_span(mean), scale, to_span(components),
          metric == "cosine" ? Metric::kCosine : Metric::kEuclidean};
}

// All but the samples is copied, so that Python cannot modify it while the GIL is released.
struct BuildInputs {
  BuildInputs(py::handle matrix, int dimensions, const Array<int32_t>& sample_labels,
              const Array<int32_t>& held_out_ids)
      : labels(to_vector(sample_labels)) {
    const std::optional<MatrixView> view = try_view_matrix(matrix, dimensions);
    check_argument(view.has_value(), "samples must be a nonempty C-contiguous array of shape (n, ",
                   dimensions, ") and dtype uint8, float32 or float64");
    samples = *view;
    check_range("the number of samples", samples.row_count, 1, kMaxSamples);
    held_out.resize(samples.row_count);
    for (const int32_t id : to_span(held_out_ids)) {
      check_range("held_out_ids", id, 0, samples.row_count - 1);
      held_out[id] = true;
    }
  }

  std::vector<int32_t> labels;
  MatrixView samples;
  std::vector<uint8_t> held_out;
};

py::dict train_ivf_clusters(py::handle samples, const Array<int32_t>& labels,
                            const Projection& projection, const Array<int32_t>& held_out_ids) {
  const BuildInputs inputs(samples, projection.dimensions(), labels, held_out_ids);
  return to_dict(call_without_gil([&] {
    const PointMatrix points = projection.apply(inputs.samples, check_signals);
    return train_clusters(points, inputs.labels, inputs.held_out, check_signals);
  }));
}

// Owns a reference to the samples. pybind11's keep_alive<0, 1> crashes on an invalid argument.
struct OwningIndex : IVFIndex {
  py::object samples_owner;
};

OwningIndex build_ivf_index(py::handle samples, const Array<int32_t>& labels,
                            const Projection& projection, const Array<int32_t>& held_out_ids,
                            const Array<int32_t>& cluster_ids,
                            const Array<int32_t>& coarse_cluster_ids) {
  const BuildInputs inputs(samples, projection.dimensions(), labels, held_out_ids);
  const ClusterAssignments assignments = {to_vector(cluster_ids), to_vector(coarse_cluster_ids)};
  const auto build = [&] {
    return IVFIndex(inputs.samples, inputs.labels, projection, assignments, inputs.held_out,
                    check_signals);
  };
  return {call_without_gil(build), py::reinterpret_borrow<py::object>(samples)};
}

std::vector<int32_t> to_sample_ids(const IVFIndex& index, const Array<int32_t>& array) {
  const std::vector<int32_t> ids = to_vector(array);
  for (const int32_t id : ids) check_range("sample_ids", id, 0, index.samples.row_count - 1);
  return ids;
}

Array<int32_t> select_unique_samples(const OwningIndex& index, const Array<int32_t>& sample_ids) {
  const std::vector<int32_t> ids = to_sample_ids(index, sample_ids);
  return to_array(call_without_gil([&] { return exclude_duplicated(index, ids); }));
}

Array<int64_t> predict_leave_one_out(const OwningIndex& index, const Array<int32_t>& sample_ids,
                                     int k, const SearchParameters& parameters) {
  const std::vector<int32_t> ids = to_sample_ids(index, sample_ids);
  check_range("k", k, 1, index.samples.row_count - 1);
  Array<int64_t> labels(ids.size());
  call_without_gil([&] {
    classify_leave_one_out(index, ids, k, parameters, labels.mutable_data(), check_signals);
  });
  return labels;
}

// Returns one row for each neighbor, with the fields of CalibratedParameters as columns.
Array<float> measure_parameter_rows(const OwningIndex& index, const Array<int32_t>& sample_ids,
                                    int k) {
  const std::vector<int32_t> ids = to_sample_ids(index, sample_ids);
  check_range("k", k, 1, index.samples.row_count - 1);
  const std::vector<CalibratedParameters> rows =
      call_without_gil([&] { return measure_required_parameters(index, ids, k, check_signals); });
  return Array<float>({rows.size(), sizeof(CalibratedParameters) / sizeof(float)},
                      reinterpret_cast<const float*>(rows.data()));
}

SearchParameters make_search_parameters(float coarse_probe_radius_factor, float probe_radius_factor,
                                        float rerank_ratio, float early_exit_ratio,
                                        float radius_check_ratio, bool exact_fallback) {
  for (const float value : {coarse_probe_radius_factor, probe_radius_factor, rerank_ratio}) {
    check_argument(std::abs(value) < 1e15f,
                   "the radius factors and rerank_ratio must be within ±1e15, got ", value);
  }
  return {{coarse_probe_radius_factor, probe_radius_factor, rerank_ratio, early_exit_ratio},
          radius_check_ratio,
          exact_fallback};
}

// A method that returns `Operation(request)`, or None if the queries must be converted first.
// Null `parameters` request an exact search.
template <auto Operation>
py::object run_search(const OwningIndex& index, py::handle queries, int k,
                      const SearchParameters* parameters) {
  check_range("k", k, 1, index.samples.row_count);
  const std::optional<MatrixView> view = try_view_matrix(queries, index.samples.dimensions);
  if (!view) return py::none();
  const auto copy = parameters ? std::optional(*parameters) : std::nullopt;
  return Operation(SearchRequest{index, *view, k, copy, check_signals});
}

py::object find_neighbor_arrays(const SearchRequest& request) {
  Array<double> distances({request.queries.row_count, int64_t{request.k}});
  Array<int64_t> sample_ids({request.queries.row_count, int64_t{request.k}});
  call_without_gil(
      [&] { find_neighbors(request, distances.mutable_data(), sample_ids.mutable_data()); });
  return py::make_tuple(distances, sample_ids);
}

template <int64_t* ClassifyOutputs::* Field>
py::object classify_into_field(const SearchRequest& request) {
  Array<int64_t> values(request.queries.row_count);
  ClassifyOutputs outputs = {};
  outputs.*Field = values.mutable_data();
  call_without_gil([&] { classify(request, outputs); });
  return values;
}

py::object predict_probabilities(const SearchRequest& request) {
  Array<double> probabilities({request.queries.row_count, int64_t{request.index.class_count}});
  call_without_gil([&] {
    std::fill_n(probabilities.mutable_data(), probabilities.size(), 0.0);
    classify(request, {nullptr, probabilities.mutable_data(), nullptr});
  });
  return probabilities;
}

// Only factory functions create instances: pybind11's `__new__` returns unconstructed memory.
template <class T>
py::class_<T> bind_opaque_class(py::module_& module, const char* name) {
  const py::custom_type_setup disallow_instantiation(
      [](PyHeapTypeObject* type) { type->ht_type.tp_flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION; });
  return py::class_<T>(module, name, py::is_final(), disallow_instantiation);
}

void bind(py::module_& module) {
  using namespace py::literals;
  module.attr("knn_max_dimensions") = kMaxDimensions;
  module.attr("knn_max_samples") = kMaxSamples;
  module.attr("knn_component_multiple") = kPanelSize;

  bind_opaque_class<Projection>(module, "Projection");
  bind_opaque_class<SearchParameters>(module, "SearchParameters");
  bind_opaque_class<OwningIndex>(module, "IVFIndex")
      .def_property_readonly("nbytes", [](const OwningIndex& index) { return index.nbytes(); })
      .def("get_labels", [](const OwningIndex& index) { return to_array(index.labels); })
      .def("get_assignments",
           [](const OwningIndex& index) { return to_dict(index.get_assignments()); })
      .def("select_unique_samples", select_unique_samples)
      .def("predict_leave_one_out", predict_leave_one_out)
      .def("measure_required_parameters", measure_parameter_rows)
      .def("find_neighbors", run_search<find_neighbor_arrays>)
      .def("predict", run_search<classify_into_field<&ClassifyOutputs::labels>>)
      .def("predict_proba", run_search<predict_probabilities>)
      .def("count_distances", run_search<classify_into_field<&ClassifyOutputs::distance_counts>>);

  module.def("make_projection", make_projection, py::kw_only(), "mean"_a, "scale"_a, "components"_a,
             "metric"_a);
  module.def("make_search_parameters", make_search_parameters, py::kw_only(),
             "coarse_probe_radius_factor"_a, "probe_radius_factor"_a, "rerank_ratio"_a,
             "early_exit_ratio"_a, "radius_check_ratio"_a, "exact_fallback"_a);
  module.def("train_ivf_clusters", train_ivf_clusters, py::kw_only(), "samples"_a, "labels"_a,
             "projection"_a, "held_out_ids"_a);
  module.def("build_ivf_index", build_ivf_index, py::kw_only(), "samples"_a, "labels"_a,
             "projection"_a, "held_out_ids"_a, "cluster_ids"_a, "coarse_cluster_ids"_a);
}

}  // namespace
}  // namespace fastbdr::knn

void fastbdr::bind_knn(py::module_& module) { knn::bind(module); }
