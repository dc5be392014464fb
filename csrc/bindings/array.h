// A validated view of an ndarray or a tensor. Tensors are read through DLPack and created through
// torch's Python API, so the module links no libtorch and works with every torch version.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "common/dtype.h"

namespace fastbdr {

namespace py = pybind11;

using Shape = std::span<const int64_t>;

py::tuple to_tuple(Shape shape);

class Array {
 public:
  static constexpr int kHost = -1;
  enum class Kind { kFloat, kInteger, kBool, kOther };

  // Any other type of object goes through numpy.asarray. `name` appears in error messages.
  Array(py::handle object, const char* name);

  const char* name() const { return name_; }
  Kind kind() const { return kind_; }
  Shape shape() const { return shape_; }
  int64_t size() const { return size_; }
  int device() const { return device_; }  // kHost, or the index of a CUDA device

  // The floating-point dtype in which the kernels read this array.
  DType get_float_dtype() const;

  // Whether the memory holds aligned elements of `dtype`. `data` and `get_stride` require that.
  bool has_dtype(DType dtype) const { return dtype_ == dtype; }
  void* data() const { return data_; }
  int64_t get_stride(int dim) const { return strides_[dim] >> stride_shift_; }  // in elements

  // Replaces the array by a C-contiguous copy in `dtype`, unless it is such an array already.
  void ensure_contiguous(DType dtype);

  template <class T = void>
  const T* read(DType dtype) {
    ensure_contiguous(dtype);
    return static_cast<const T*>(data_);
  }

  // Throws unless the array is C-contiguous and of `dtype`, since a copy would lose the writes.
  template <class T = void>
  T* write(DType dtype) const {
    check_writable(dtype);
    return static_cast<T*>(data_);
  }

  // A new array of the same library, on the same device.
  Array allocate(DType dtype, Shape shape) const;
  Array allocate(DType dtype, int64_t size) const { return allocate(dtype, {&size, 1}); }
  // A new dense tensor with this tensor's shape, dtype and dimension order.
  Array empty_like() const;

  py::object to_python() const;

  void check_same_device(const Array& other) const;
  [[noreturn]] void throw_dtype_error(const char* expected) const;

 private:
  void view_ndarray();
  void view_tensor();
  bool is_contiguous() const;
  void check_writable(DType dtype) const;

  py::object object_;
  const char* name_;
  bool is_tensor_ = false;
  // A new host tensor is an ndarray until `to_python`.
  bool returns_tensor_ = false;
  int device_ = kHost;
  Kind kind_ = Kind::kOther;
  std::optional<DType> dtype_;  // set if the kernels can read the elements in place
  void* data_ = nullptr;
  Shape shape_;
  const int64_t* strides_ = nullptr;
  int stride_shift_ = 0;  // numpy's strides are in bytes, and DLPack's in elements
  int64_t size_ = 1;
};

// Empty if `object` is None. Throws unless the array is on the device of `reference`.
std::optional<Array> make_optional_array(py::handle object, const char* name,
                                         const Array& reference);

}  // namespace fastbdr
