// Matrices and aligned buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <vector>

#include "common/dtype.h"

namespace fastbdr::knn {

// List entries are stored, and distances written, in blocks of this many.
inline constexpr int kBlockSize = 16;
inline constexpr int kCacheLineBytes = 64;

FASTBDR_INLINE constexpr int64_t round_up(int64_t count, int64_t multiple) {
  return ceil_div(count, multiple) * multiple;
}

// A non-owning view of a row-major matrix of uint8, float32 or float64.
struct MatrixView {
  const void* data;
  DType dtype;
  int64_t row_count;
  int dimensions;

  FASTBDR_INLINE int64_t row_bytes() const {
    return dimensions * (dtype == DType::kUInt8 ? 1 : dtype == DType::kFloat32 ? 4 : 8);
  }
  FASTBDR_INLINE const char* row(int64_t index) const {
    return static_cast<const char*>(data) + index * row_bytes();
  }
};

// Aligns to cache lines, because a vector load that straddles two costs as much as two loads.
template <class T>
struct CacheLineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{kCacheLineBytes};

  CacheLineAllocator() = default;
  template <class U>
  CacheLineAllocator(const CacheLineAllocator<U>&) {}
  T* allocate(size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
  }
  void deallocate(T* memory, size_t) { ::operator delete(memory, kAlignment); }
  bool operator==(const CacheLineAllocator&) const = default;
};

template <class T>
using Buffer = std::vector<T, CacheLineAllocator<T>>;

// Grows `buffer` to at least `size` and returns its data. Scratch buffers never shrink, so only
// the first searches of a thread allocate.
template <class Container>
auto* ensure_size(Container& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

template <class... Containers>
int64_t count_bytes(const Containers&... containers) {
  return (... + (containers.size() * sizeof(containers[0])));
}

// Samples or centroids in the projected space, each zero-padded to a multiple of kBlockSize.
class PointMatrix {
 public:
  PointMatrix() = default;
  PointMatrix(int64_t count, int width)
      : width_(width), stride_(round_up(width, kBlockSize)), values_(count * stride_) {}

  int width() const { return width_; }
  int64_t count() const { return values_.size() / stride_; }
  int64_t nbytes() const { return count_bytes(values_); }
  float* operator[](int64_t index) { return values_.data() + index * stride_; }
  const float* operator[](int64_t index) const { return values_.data() + index * stride_; }

 private:
  int width_ = 0;
  int64_t stride_ = kBlockSize;
  Buffer<float> values_;
};

}  // namespace fastbdr::knn
