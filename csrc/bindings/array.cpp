#include "bindings/array.h"

#include <pybind11/numpy.h>

#include <bit>
#include <vector>

#include "bindings/torch_api.h"
#include "cpu/buffer_pool.h"

namespace fastbdr {
namespace {

using namespace py::literals;
static_assert(sizeof(py::ssize_t) == sizeof(int64_t));

struct DTypeInfo {
  DType dtype;
  const char* name;  // in numpy and in torch
  DLDataTypeCode dlpack_code;
  int item_size;
  int numpy_type_number;
};

// In DType's order.
constexpr DTypeInfo kDTypes[] = {
    {DType::kFloat16, "float16", kDLFloat, 2, 23},
    {DType::kBFloat16, "bfloat16", kDLBfloat, 2, -1},
    {DType::kFloat32, "float32", kDLFloat, 4, py::dtype::num_of<float>()},
    {DType::kFloat64, "float64", kDLFloat, 8, py::dtype::num_of<double>()},
    {DType::kBool, "bool", kDLBool, 1, py::dtype::num_of<bool>()},
    {DType::kInt32, "int32", kDLInt, 4, py::dtype::num_of<int32_t>()},
    {DType::kInt64, "int64", kDLInt, 8, py::dtype::num_of<int64_t>()},
    {DType::kUInt8, "uint8", kDLUInt, 1, py::dtype::num_of<uint8_t>()},
};

const DTypeInfo& get_info(DType dtype) { return kDTypes[static_cast<int>(dtype)]; }

py::object steal_or_throw(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object call_function(const py::object& function, py::handle argument) {
  return steal_or_throw(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

py::handle get_torch_dtype(DType dtype) {
  static py::handle cache[std::size(kDTypes)];  // guarded by the GIL, and never freed
  py::handle& type = cache[static_cast<int>(dtype)];
  if (!type) type = py::getattr(TorchApi::get()->module, get_info(dtype).name).release();
  return type;
}

// reference.new_empty(shape, dtype=dtype) as a vectorcall, which builds no keyword dictionary.
py::object make_tensor(py::handle reference, DType dtype, Shape shape) {
  const TorchApi& torch = *TorchApi::get();
  const py::tuple sizes = to_tuple(shape);
  PyObject* const arguments[] = {reference.ptr(), sizes.ptr(), get_torch_dtype(dtype).ptr()};
  return steal_or_throw(
      PyObject_Vectorcall(torch.new_empty.ptr(), arguments, 2, torch.dtype_keyword.ptr()));
}

// A host tensor in pooled memory. `strides` is null for a C-contiguous one, and otherwise dense.
py::object make_pooled_tensor(DType dtype, Shape shape, const int64_t* strides, size_t byte_count) {
  struct Owner {
    std::vector<int64_t> shape, strides;
    PooledBuffer* buffer;
    DLManagedTensorVersioned managed = {};
  };
  const int dim_count = static_cast<int>(shape.size());
  auto* owner = new Owner{
      {shape.begin(), shape.end()}, std::vector<int64_t>(dim_count), acquire_buffer(byte_count)};
  for (int64_t dim = dim_count - 1, stride = 1; dim >= 0; stride *= shape[dim--])
    owner->strides[dim] = strides ? strides[dim] : stride;
  const DTypeInfo& info = get_info(dtype);
  owner->managed = {
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = owner,
      .deleter =
          [](DLManagedTensorVersioned* managed) {
            const auto* context = static_cast<Owner*>(managed->manager_ctx);
            release_buffer(context->buffer);
            delete context;
          },
      .flags = 0,
      .dl_tensor = {.data = owner->buffer->data,
                    .device = {kDLCPU, 0},
                    .ndim = dim_count,
                    .dtype = {uint8_t(info.dlpack_code), uint8_t(8 * info.item_size), 1},
                    .shape = owner->shape.data(),
                    .strides = owner->strides.data(),
                    .byte_offset = 0}};
  void* tensor = nullptr;
  if (TorchApi::get()->dlpack->managed_tensor_to_py_object_no_sync(&owner->managed, &tensor) != 0)
    throw py::error_already_set();
  return steal_or_throw(static_cast<PyObject*>(tensor));
}

std::string get_device_name(int device) {
  return device == Array::kHost ? "cpu" : "cuda:" + std::to_string(device);
}

}  // namespace

py::tuple to_tuple(Shape shape) {
  py::tuple sizes(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) sizes[i] = shape[i];
  return sizes;
}

Array::Array(py::handle object, const char* name)
    : object_(py::reinterpret_borrow<py::object>(object)), name_(name) {
  if (!py::isinstance<py::array>(object)) {
    const TorchApi* torch = TorchApi::get();
    returns_tensor_ = is_tensor_ =
        torch &&
        PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch->tensor_type.ptr()));
    if (!is_tensor_) object_ = py::module_::import("numpy").attr("asarray")(object);
  }
  is_tensor_ ? view_tensor() : view_ndarray();
  for (const int64_t length : shape_) size_ *= length;
  if (!data_ && size_ > 0)
    throw py::value_error(std::string(name_) + " has no memory: its storage was freed");
  // The kernels assume that elements are aligned.
  if (dtype_ && reinterpret_cast<uintptr_t>(data_) & (get_info(*dtype_).item_size - 1))
    dtype_.reset();
}

void Array::view_ndarray() {
  const auto array = py::reinterpret_borrow<py::array>(object_);
  const py::dtype type = array.dtype();
  const char kind = type.kind();
  if (kind == 'f') kind_ = Kind::kFloat;
  if (kind == 'i' || kind == 'u') kind_ = Kind::kInteger;
  if (kind == 'b') kind_ = Kind::kBool;
  for (const DTypeInfo& info : kDTypes) {
    if (info.numpy_type_number == type.num() && type.byteorder() != '>') dtype_ = info.dtype;
  }
  data_ = const_cast<void*>(array.data());
  shape_ = {reinterpret_cast<const int64_t*>(array.shape()), static_cast<size_t>(array.ndim())};
  strides_ = reinterpret_cast<const int64_t*>(array.strides());
  if (!dtype_) return;
  const unsigned item_size = get_info(*dtype_).item_size;
  stride_shift_ = std::countr_zero(item_size);
  for (size_t dim = 0; dim < shape_.size(); ++dim) {
    if (strides_[dim] & (item_size - 1)) dtype_.reset();  // as in a packed structured array
  }
}

void Array::view_tensor() {
  const TorchApi& torch = *TorchApi::get();
  // A subclass such as DTensor or FakeTensor may have a shape but no memory.
  if (!py::type::handle_of(object_).is(torch.tensor_type) &&
      !object_.attr("__torch_dispatch__").is(torch.tensor_type.attr("__torch_dispatch__"))) {
    throw py::type_error(std::string(name_) + " must be a plain tensor, got " +
                         Py_TYPE(object_.ptr())->tp_name);
  }
  DLTensor tensor;
  if (torch.dlpack->dltensor_from_py_object_no_sync(object_.ptr(), &tensor) != 0)
    throw py::error_already_set();

  const DLDeviceType device_type = tensor.device.device_type;
  if (device_type == kDLCUDA) {
    device_ = tensor.device.device_id;
  } else if (device_type != kDLCPU && device_type != kDLCUDAHost) {
    throw py::value_error(py::str("{} must be on the CPU or a CUDA device, got {}")
                              .format(name_, object_.attr("device")));
  }
  const int code = tensor.dtype.code;
  if (code == kDLFloat || code == kDLBfloat) kind_ = Kind::kFloat;
  if (code == kDLInt || code == kDLUInt) kind_ = Kind::kInteger;
  if (code == kDLBool) kind_ = Kind::kBool;
  for (const DTypeInfo& info : kDTypes) {
    if (info.dlpack_code == code && info.item_size * 8 == tensor.dtype.bits) dtype_ = info.dtype;
  }
  shape_ = {tensor.shape, static_cast<size_t>(tensor.ndim)};
  strides_ = tensor.strides;
  if (tensor.data) data_ = static_cast<char*>(tensor.data) + tensor.byte_offset;
}

DType Array::get_float_dtype() const {
  if (kind_ == Kind::kOther) throw_dtype_error("real numbers");
  return kind_ == Kind::kFloat && dtype_ ? *dtype_ : DType::kFloat64;
}

bool Array::is_contiguous() const {
  int64_t expected_stride = 1;
  for (int dim = static_cast<int>(shape_.size()) - 1; dim >= 0 && size_ > 0; --dim) {
    if (shape_[dim] != 1 && get_stride(dim) != expected_stride) return false;
    expected_stride *= shape_[dim];
  }
  return true;
}

void Array::ensure_contiguous(DType dtype) {
  if (has_dtype(dtype) && is_contiguous()) return;
  const py::object copy =
      is_tensor_ ? object_.attr("detach")().attr("to")(
                       get_torch_dtype(dtype), "copy"_a = true,
                       "memory_format"_a = TorchApi::get()->module.attr("contiguous_format"))
                 : py::module_::import("numpy").attr("array")(object_, get_info(dtype).name,
                                                              "order"_a = "C");
  *this = Array(copy, name_);
}

void Array::check_writable(DType dtype) const {
  if (!has_dtype(dtype)) throw_dtype_error(get_info(dtype).name);
  if (!is_contiguous()) throw py::value_error(std::string(name_) + " must be contiguous");
}

Array Array::allocate(DType dtype, Shape shape) const {
  if (device_ != kHost) return {make_tensor(object_, dtype, shape), "output"};
  size_t byte_count = get_info(dtype).item_size;
  for (const int64_t length : shape) byte_count *= length;
  if (returns_tensor_ && byte_count >= kMinPooledBytes)
    return {make_pooled_tensor(dtype, shape, nullptr, byte_count), "output"};
  // Through numpy even for a tensor, which takes half as long as torch.empty.
  Array output(py::array(py::dtype(get_info(dtype).numpy_type_number), shape), "output");
  output.returns_tensor_ = returns_tensor_;
  return output;
}

Array Array::empty_like() const {
  if (!is_tensor_) throw py::type_error(std::string(name_) + " must be a tensor, got an ndarray");
  const Array output(call_function(TorchApi::get()->empty_like, object_), "output");
  const size_t byte_count = output.dtype_ ? size_ * get_info(*output.dtype_).item_size : 0;
  if (device_ != kHost || byte_count < kMinPooledBytes) return output;
  // torch has chosen the strides. Its memory is still untouched, so it cost no page faults.
  return {make_pooled_tensor(*output.dtype_, shape_, output.strides_, byte_count), "output"};
}

py::object Array::to_python() const {
  if (returns_tensor_ && !is_tensor_) return call_function(TorchApi::get()->from_numpy, object_);
  return object_;
}

void Array::check_same_device(const Array& other) const {
  if (device_ == other.device_) return;
  throw py::value_error(
      py::str("{} is on {}, but {} is on {}")
          .format(name_, get_device_name(device_), other.name_, get_device_name(other.device_)));
}

void Array::throw_dtype_error(const char* expected) const {
  throw py::type_error(
      py::str("{} must hold {}, got dtype {}").format(name_, expected, object_.attr("dtype")));
}

std::optional<Array> make_optional_array(py::handle object, const char* name,
                                         const Array& reference) {
  if (object.is_none()) return std::nullopt;
  Array array(object, name);
  array.check_same_device(reference);
  return array;
}

}  // namespace fastbdr
