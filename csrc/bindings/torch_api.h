// The parts of torch's Python API that the bindings call.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

namespace fastbdr {

struct TorchApi {
  pybind11::object module;
  pybind11::object tensor_type = module.attr("Tensor");
  pybind11::object from_numpy = module.attr("from_numpy");
  pybind11::object empty_like = module.attr("empty_like");
  pybind11::object new_empty = tensor_type.attr("new_empty");
  pybind11::object dtype_keyword =
      pybind11::make_tuple(pybind11::module_::import("sys").attr("intern")("dtype"));
  // DLPack's C exchange API, which describes a tensor without a Python call or an allocation.
  const DLPackExchangeAPI* dlpack = pybind11::capsule(tensor_type.attr("__dlpack_c_exchange_api__"))
                                        .get_pointer<DLPackExchangeAPI>();

  // Null until the program has imported torch, since no object can be a tensor before that.
  static const TorchApi* get() {
    static const TorchApi* api = nullptr;  // guarded by the GIL, and never freed
    if (api || !PyDict_GetItemString(PyImport_GetModuleDict(), "torch")) return api;
    return api = new TorchApi{pybind11::module_::import("torch")};
  }

  // OpenMP's thread count is thread-local. torch applies the value of torch.set_num_threads to a
  // new thread only when that thread first asks for it.
  static void initialize_thread() {
    thread_local bool is_initialized = false;
    if (is_initialized || !get()) return;
    get()->module.attr("get_num_threads")();
    is_initialized = true;
  }
};

}  // namespace fastbdr
