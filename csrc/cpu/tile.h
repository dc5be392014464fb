// A tile is one SIMD vector's worth of rows. With one row per lane, the vectors are full whether
// there are ten classes or a thousand.
#pragma once

#include <cstring>

#include "common/logits.h"
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace fastbdr::FASTBDR_TARGET {

// Up to this many classes, transposing a tile costs less than horizontal reductions of its rows.
inline constexpr int kMaxTransposedClasses = 128;

// Whether the kernels vectorize over the classes of one row instead.
FASTBDR_INLINE bool has_long_rows(const LogitsBatch& batch) {
  return batch.layout.class_stride == 1 && batch.class_count > kMaxTransposedClasses;
}

// With strided classes, this many rows give long enough sequential accesses to each class.
inline constexpr int64_t kStridedBlockRows = 512;

FASTBDR_INLINE ChunkedRange split_rows(const LogitsBatch& batch) {
  constexpr int64_t kMaxSerialLogits = 8192, kMaxTileRows = 16;
  const int64_t max_serial_rows = ceil_div(kMaxSerialLogits, max(batch.class_count, int64_t{8}));
  if (batch.row_count <= max_serial_rows) return {batch.row_count, max_serial_rows};
  // With fewer chunks than this, the threads' shares would be uneven.
  constexpr int64_t kMinChunkCount = 8;
  const int64_t grain_size = min(max_serial_rows, ceil_div(batch.row_count, kMinChunkCount));
  if (has_long_rows(batch)) return {batch.row_count, grain_size};
  const bool has_blocks = batch.layout.class_stride != 1 && batch.row_count > kStridedBlockRows;
  const int64_t alignment = has_blocks ? kStridedBlockRows : kMaxTileRows;
  return {batch.row_count, ceil_div(grain_size, alignment) * alignment};
}

// With strided classes each class is a separate stream, and there are more of them than the
// hardware prefetcher tracks. This prefetches into the L2 cache, where the streams do not evict
// each other.
FASTBDR_INLINE void prefetch_later_tile(const void* address) {
  constexpr int kDistanceBytes = 256;
  __builtin_prefetch(static_cast<const char*>(address) + kDistanceBytes, 0, 2);
}

// The hardware prefetcher alone reaches two thirds of the memory bandwidth in these kernels.
enum Access { kRead, kWrite };
template <Access kAccess>
FASTBDR_INLINE void prefetch_stream(const void* address) {
  constexpr int kDistanceBytes = kAccess == kRead ? 4096 : 2048;
  __builtin_prefetch(static_cast<const char*>(address) + kDistanceBytes, kAccess);
}

constexpr int even_lane(int lane) { return 2 * lane; }

template <class T>
struct Tile {
  using acc_t = acc_type<T>;
  using V = Vector<acc_t>;
  using Ints = IntsLike<V>;
  static constexpr int kMaxRows = kLanes<acc_t>;

  const LogitsBatch* batch;
  int64_t first_row;
  int64_t row_count;
  int64_t offset;  // of the first row's logits; the other rows follow at the inner stride

  // The largest tile that starts at `first_row` and ends by `end_row`.
  FASTBDR_INLINE static Tile make(const LogitsBatch& batch, int64_t first_row, int64_t end_row) {
    const int64_t limit = min(end_row - first_row, batch.layout.count_uniform_rows(first_row));
    return {&batch, first_row, min(int64_t{kMaxRows}, limit), batch.layout.get_offset(first_row)};
  }

  FASTBDR_INLINE const T* get_logits(int64_t row = 0) const {
    return static_cast<const T*>(batch->logits) + offset + row * batch->layout.inner_stride;
  }

  // The tile's slice of an array that has one value for each row of the batch.
  FASTBDR_INLINE V load_values(const void* array) const {
    return load_widened(static_cast<const acc_t*>(array) + first_row, row_count);
  }
  template <class Element, class Values>
  FASTBDR_INLINE void store_values(Element* array, Values values) const {
    const auto converted = __builtin_convertvector(values, Vector<Element, kMaxRows>);
    if (row_count == kMaxRows) [[likely]]
      return store(array + first_row, converted);
    Element lanes[kLanes<Element>] = {};
    store(lanes, converted);
    store_partial(array + first_row, lanes, row_count * sizeof(Element));
  }

  // −1 where the target is `ignore_index`, and in lanes without a row.
  FASTBDR_INLINE Ints load_targets(int64_t ignore_index) const {
    const int64_t* source = batch->target + first_row;
    int64_t padded[kMaxRows];
    if (row_count < kMaxRows) [[unlikely]] {
      for (int row = 0; row < kMaxRows; ++row)
        padded[row] = row < row_count ? source[row] : ignore_index;
      source = padded;
    }
    const auto load_part = [&](int start) {
      const Vector<int64_t> wide = load(source + start);
      return bit_cast<Ints>(wide | (wide == ignore_index));
    };
    Ints targets = load_part(0);
    if constexpr (kParts<acc_t> == 2)
      targets = shuffle<kMaxRows, even_lane>(targets, load_part(kMaxRows / 2));
    // The backend has validated the targets, but another thread may have changed them since.
    return min(targets, splat<Ints>(batch->class_count - 1));
  }

  // `get_value(row, target)` in the lanes that have a target, and 0 in the others.
  template <class GetValue>
  FASTBDR_INLINE static V gather(Ints targets, GetValue get_value) {
    return [&]<int... Row>(std::integer_sequence<int, Row...>) __attribute__((always_inline)) {
      LaneOf<Ints> lanes[kMaxRows];
      store(lanes, targets);
      return V{(lanes[Row] >= 0 ? get_value(Row, lanes[Row]) : acc_t{})...};
    }(std::make_integer_sequence<int, kMaxRows>{});
  }

  // Calls `use(get_column)`, where `get_column(c)` returns each row's logit for class c.
  template <class Use>
  FASTBDR_INLINE auto with_columns(Use use) const {
    const int64_t class_count = batch->class_count, class_stride = batch->layout.class_stride;
    const T* logits = get_logits();
    V columns[kMaxTransposedClasses];
    if (class_stride != 1) {
      const auto load_column = [&](int64_t c) {
        prefetch_later_tile(logits + c * class_stride);
        return load_widened(logits + c * class_stride, row_count);
      };
      if (class_count > kMaxTransposedClasses) return use(load_column);
      // Read each once: image planes are often a power of two apart, and map to one cache set.
      for (int64_t c = 0; c < class_count; ++c) columns[c] = load_column(c);
      return use([&](int64_t c) { return columns[c]; });
    }
    int64_t row_stride = batch->layout.inner_stride;
    T padded[kMaxRows * kMaxTransposedClasses + kMaxRows];
    if (!can_load_full_vectors()) {
      std::memset(padded, 0, (kMaxRows * class_count + kMaxRows) * sizeof(T));
      for (int row = 0; row < row_count; ++row)
        std::memcpy(padded + row * class_count, get_logits(row), class_count * sizeof(T));
      logits = padded;
      row_stride = class_count;
    }
    for (int64_t c = 0; c < class_count; c += kMaxRows) {
      V square[kMaxRows];
#pragma GCC unroll 16
      for (int row = 0; row < kMaxRows; ++row)
        square[row] = load_widened(logits + row * row_stride + c);
      transpose(square);
#pragma GCC unroll 16
      for (int lane = 0; lane < kMaxRows; ++lane) columns[c + lane] = square[lane];
    }
    return use([&](int64_t c) { return columns[c]; });
  }

  // For contiguous classes: whether kMaxRows rows, each rounded up to whole vectors, lie within the
  // memory of the logits.
  FASTBDR_INLINE bool can_load_full_vectors() const {
    const int64_t last_offset = offset + (kMaxRows - 1) * batch->layout.inner_stride;
    return last_offset + ceil_div(batch->class_count, kMaxRows) * kMaxRows <= batch->layout.extent;
  }
};

}  // namespace fastbdr::FASTBDR_TARGET
