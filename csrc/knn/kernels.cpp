#include "knn/kernels.h"

#include "knn/integer_simd.h"

namespace fastbdr::FASTBDR_TARGET {
namespace {

using namespace knn;
using Floats = Vector<float>;
using Doubles = Vector<double>;
constexpr int kLaneCount = kLanes<float>;
constexpr int kVectorsPerBlock = kBlockSize / kLaneCount;

template <class Function>
FASTBDR_INLINE auto dispatch_row(const void* row, DType dtype, Function function) {
  if (dtype == DType::kFloat32) return function(static_cast<const float*>(row));
  if (dtype == DType::kUInt8) return function(static_cast<const uint8_t*>(row));
  return function(static_cast<const double*>(row));
}

// Magic-number rounding: at 1.5 × 2²³ a float's ulp is 1, so the addition rounds to nearest.
FASTBDR_INLINE Ints round_to_ints(Floats x) {
  constexpr float kShift = 0x1.8p23f;
  return bit_cast<Ints>(x + kShift) - bit_cast<int32_t>(kShift);
}

FASTBDR_INLINE Ints splat_word(const void* from) { return splat<Ints>(load_as<int32_t>(from)); }

// Sums the squares of `term(i)` over the full vectors V below `count`. Independent
// accumulators hide the latency of the additions.
template <class V, class Term>
FASTBDR_INLINE auto sum_squares(int count, Term term) {
  constexpr int kAccumulatorCount = 4, kStride = kWidth<V>;
  V sums[kAccumulatorCount] = {};
  int i = 0;
  for (; i + kAccumulatorCount * kStride <= count; i += kAccumulatorCount * kStride) {
#pragma GCC unroll 4
    for (int accumulator = 0; accumulator < kAccumulatorCount; ++accumulator) {
      const V x = term(i + accumulator * kStride);
      sums[accumulator] += x * x;
    }
  }
  for (; i + kStride <= count; i += kStride) {
    const V x = term(i);
    sums[0] += x * x;
  }
  return reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

float center_row(const void* row, DType dtype, int dimensions, const void* mean_data, float scale,
                 float* out) {
  return dispatch_row(row, dtype, [=]<class T>(const T* x) {
    using acc_t = acc_type<T>;
    using V = Vector<acc_t>;
    const acc_t* mean = static_cast<const acc_t*>(mean_data);
    float sum = sum_squares<V>(dimensions, [=](int i) {
      const V centered = (load_converted<V>(x + i) - load(mean + i)) * acc_t{scale};
      store(out + i, __builtin_convertvector(centered, Vector<float, kWidth<V>>));
      return centered;
    });
    for (int i = dimensions - dimensions % kWidth<V>; i < dimensions; ++i) {
      out[i] = (acc_t(x[i]) - mean[i]) * scale;
      sum += out[i] * out[i];
    }
    for (int i = dimensions; i % kBlockSize; ++i) out[i] = 0;
    return sum;
  });
}

void convert_to_float64(const void* row, DType dtype, int dimensions, double* out) {
  dispatch_row(row, dtype, [=](const auto* x) {
    int i = 0;
    for (; i + kWidth<Doubles> <= dimensions; i += kWidth<Doubles>) {
      store(out + i, load_converted<Doubles>(x + i));
    }
    for (; i < dimensions; ++i) out[i] = x[i];
  });
}

double compute_squared_distance(const double* query, const void* row, DType dtype, int dimensions,
                                double factor, const void* next_row) {
  return dispatch_row(row, dtype, [=]<class T>(const T* x) {
    double sum = sum_squares<Doubles>(dimensions, [=](int i) {
      __builtin_prefetch(static_cast<const T*>(next_row) + i);
      return load(query + i) - load_converted<Doubles>(x + i) * factor;
    });
    for (int i = dimensions - dimensions % kWidth<Doubles>; i < dimensions; ++i) {
      const double difference = query[i] - x[i] * factor;
      sum += difference * difference;
    }
    return sum;
  });
}

int32_t compute_dot(const int16_t* query, const int8_t* row, int dimensions,
                    const int8_t* next_row) {
  constexpr int kStride = kLanes<int16_t>;
  Ints sums[2] = {};
  for (int first = 0; first < dimensions; first += kCacheLineBytes) {
    __builtin_prefetch(next_row + first);
#pragma GCC unroll 8
    for (int i = 0; i < kCacheLineBytes; i += kStride) {
      Ints& sum = sums[i / kStride % 2];
      sum = add_dot_int16(sum, load_as<Ints>(query + first + i), load_as_int16(row + first + i));
    }
  }
  return reduce_sum(sums[0] + sums[1]);
}

void quantize_to_int16(const float* values, int count, float factor, int16_t* out) {
  for (int i = 0; i < count; i += kLaneCount) {
    const Ints rounded = round_to_ints(load(values + i) * factor);
    store(out + i, __builtin_convertvector(rounded, Vector<int16_t, kLaneCount>));
  }
}

// Projects `RowCount` rows on one panel. Both operands have norm 2¹⁵, so the sums fit an
// int32.
template <int RowCount>
FASTBDR_INLINE void project_tile(const int16_t* rows, const float* factors, int dimensions,
                                 const int16_t* panel, int width, float* out) {
  constexpr int kColumnCount = kPanelSize / kLaneCount;
  constexpr int kAccumulatorCount = RowCount * kColumnCount < 8 ? 8 / (RowCount * kColumnCount) : 1;
  Ints sums[kAccumulatorCount][RowCount][kColumnCount] = {};
  for (int first = 0; first < dimensions; first += 2 * kAccumulatorCount) {
#pragma GCC unroll 4
    for (int accumulator = 0; accumulator < kAccumulatorCount; ++accumulator) {
      const int i = first + 2 * accumulator;
#pragma GCC unroll 8
      for (int row = 0; row < RowCount; ++row) {
        const Ints pair = splat_word(rows + row * dimensions + i);
#pragma GCC unroll 8
        for (int column = 0; column < kColumnCount; ++column) {
          const Ints components = load_as<Ints>(panel + i * kPanelSize + 2 * column * kLaneCount);
          sums[accumulator][row][column] =
              add_dot_int16(sums[accumulator][row][column], components, pair);
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < RowCount; ++row) {
#pragma GCC unroll 8
    for (int column = 0; column < kColumnCount; ++column) {
      Ints sum = {};
#pragma GCC unroll 4
      for (int accumulator = 0; accumulator < kAccumulatorCount; ++accumulator)
        sum += sums[accumulator][row][column];
      store(out + row * width + column * kLaneCount,
            __builtin_convertvector(sum, Floats) * factors[row]);
    }
  }
}

void project(const int16_t* rows, const float* factors, int count, int dimensions,
             const int16_t* components, int width, float* out) {
  constexpr int kTileRows =
      kVectorBytes == 64 ? 8 : kVectorBytes / 16;  // rows that fit the registers
  for (int row = 0; row < count;) {
    const bool is_full_tile = row + kTileRows <= count;
    for (int component = 0; component < width; component += kPanelSize) {
      (is_full_tile ? project_tile<kTileRows>
                    : project_tile<1>)(rows + row * dimensions, factors + row, dimensions,
                                       components + component * dimensions, width,
                                       out + row * width + component);
    }
    row += is_full_tile ? kTileRows : 1;
  }
}

// A nonzero `Width` unrolls the loops, and keeps the query's codes in registers.
template <int Width>
float scan_codes(const ListView& list, const float* point, int8_t* __restrict query_codes,
                 float* __restrict distances) {
  const int width = Width ? Width : list.width;
  const auto get_residual = [&](int i) { return load(point + i) - load(list.centroid + i); };
  Floats abs_maxima = splat<Floats>(1e-15f);
  for (int i = 0; i < width; i += kLaneCount) {
    abs_maxima = max(max(get_residual(i), -get_residual(i)), abs_maxima);
  }
  const float abs_max = reduce_max(abs_maxima);
  const float scale = abs_max * (1.0f / 127), inverse_scale = 127 / abs_max;

  Ints code_sum = {}, code_squares = {};
  for (int i = 0; i < width; i += kLaneCount) {
    const Ints code = round_to_ints(get_residual(i) * inverse_scale);
    store(query_codes + i, __builtin_convertvector(code, Vector<int8_t, kLaneCount>));
    code_sum += code;
    code_squares += code * code;
  }
  const float squared_norm = reduce_sum(code_squares) * scale * scale;
  const Ints bias = splat<Ints>(kCodeZeroPoint * reduce_sum(code_sum));

  const uint8_t* block = list.codes;
  const uint16_t* scales = list.scales;
  const float* squared_norms = list.squared_norms;
  for (int first = 0, count = list.size; first < count; first += kBlockSize) {
    Ints sums[2][kVectorsPerBlock] = {};
#pragma GCC unroll 8
    for (int i = 0; i < width; i += kWidthMultiple) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half, block += 4 * kBlockSize) {
        const Ints quad = splat_word(query_codes + i + 4 * half);
#pragma GCC unroll 4
        for (int v = 0; v < kVectorsPerBlock; ++v) {
          sums[half][v] =
              add_dot_int8(sums[half][v], load_as<Ints>(block + v * kVectorBytes), quad);
        }
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectorsPerBlock; ++v) {
      const int entry = first + v * kLaneCount;
      const Floats dot = __builtin_convertvector(sums[0][v] + sums[1][v] - bias, Floats);
      const Floats entry_scale = bit_cast<Floats>(load_converted<Ints>(scales + entry) << 16);
      const Floats squared =
          load(squared_norms + entry) + squared_norm - 2 * scale * entry_scale * dot;
      store(distances + entry, max(squared, Floats{}));
    }
  }
  // The second term bounds the float32 cancellation error of ‖a‖² + ‖b‖² − 2 a · b.
  return 0.5f * scale * __builtin_sqrtf(width) + 1e-3f * __builtin_sqrtf(squared_norm);
}

float scan_points(const ListView& list, const float* point, float* __restrict distances) {
  const int width = list.width;
  const float round_down_factor = 1 - width * 0x1p-24f;  // rounding must not overestimate
  for (int first = 0; first < list.size; first += kBlockSize) {
    const float* block = list.points + int64_t{first} * width;
    Floats sums[kVectorsPerBlock] = {};
    for (int i = 0; i < width; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectorsPerBlock; ++v) {
        const Floats x = load(block + i * kBlockSize + v * kLaneCount) - point[i];
        sums[v] += x * x;
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectorsPerBlock; ++v) {
      store(distances + first + v * kLaneCount, sums[v] * round_down_factor);
    }
  }
  return 0;
}

float scan_list(const ListView& list, const float* point, int8_t* query_codes, float* distances) {
  if (list.points) return scan_points(list, point, distances);
  switch (list.width) {
    case 8:
      return scan_codes<8>(list, point, query_codes, distances);
    case 16:
      return scan_codes<16>(list, point, query_codes, distances);
    case 32:
      return scan_codes<32>(list, point, query_codes, distances);
    case 64:
      return scan_codes<64>(list, point, query_codes, distances);
    case 128:
      return scan_codes<128>(list, point, query_codes, distances);
    default:
      return scan_codes<0>(list, point, query_codes, distances);
  }
}

ArgMin find_min(const float* distances, int count) {
  Floats minimum = splat<Floats>(kInfinity<float>);
  Ints min_index = {}, index = iota<Ints>();
  for (int i = 0; i < count; i += kLaneCount, index += kLaneCount) {
    const Floats x = load(distances + i);
    min_index = x < minimum ? index : min_index;
    minimum = min(x, minimum);
  }
  const float min_distance = reduce_min(minimum);
  return {min_distance, reduce_min(minimum == min_distance ? min_index : splat<Ints>(count))};
}

int find_nearest_centroid(const float* point, int width, const float* centroids, int count) {
  constexpr int kAccumulatorCount = 4;
  float distances[kMaxCentroids];
  for (int first = 0; first < count; first += kAccumulatorCount * kLaneCount) {
    Floats sums[kAccumulatorCount] = {};
    for (int i = 0; i < width; ++i) {
#pragma GCC unroll 4
      for (int accumulator = 0; accumulator < kAccumulatorCount; ++accumulator) {
        const Floats x =
            load(centroids + i * kMaxCentroids + first + accumulator * kLaneCount) - point[i];
        sums[accumulator] += x * x;
      }
    }
#pragma GCC unroll 4
    for (int accumulator = 0; accumulator < kAccumulatorCount; ++accumulator) {
      const int offset = first + accumulator * kLaneCount;
      store(distances + offset,
            iota<Ints>() + offset < count ? sums[accumulator] : splat<Floats>(kInfinity<float>));
    }
  }
  return find_min(distances, count).index;
}

float find_other_class_min(const float* distances, const int32_t* labels, int count,
                           int32_t label) {
  Floats minimum = splat<Floats>(kInfinity<float>);
  for (int i = 0; i < count; i += kLaneCount) {
    const Floats infinity = splat<Floats>(kInfinity<float>);
    minimum = min(load(labels + i) == label ? infinity : load(distances + i), minimum);
  }
  return reduce_min(minimum);
}

// Branchless: the k-th smallest of the kBlockSize lane-wise minima.
float bound_kth_smallest(const float* distances, int count, int k) {
  float minima[kBlockSize];
  for (int lane = 0; lane < kBlockSize; lane += kLaneCount) {
    Floats minimum = splat<Floats>(kInfinity<float>);
    for (int i = 0; i < count; i += kBlockSize) minimum = min(load(distances + i + lane), minimum);
    store(minima + lane, minimum);
  }
  Floats bound = splat<Floats>(kInfinity<float>);
  for (int lane = 0; lane < kBlockSize; lane += kLaneCount) {
    const Floats value = load(minima + lane);
    Ints rank = {};
#pragma GCC unroll 16
    for (const float other : minima) rank = other <= value ? rank + 1 : rank;
    bound = rank >= k ? min(value, bound) : bound;
  }
  return reduce_min(bound);
}

int select_at_most(const float* distances, int count, float threshold, int32_t* out) {
  int selected_count = 0;
  Ints index = iota<Ints>();
  for (int i = 0; i < count; i += kLaneCount, index += kLaneCount) {
    selected_count += compress_store_at_most(out + selected_count, index, load(distances + i),
                                             splat<Floats>(threshold));
  }
  return selected_count;
}

int select_probes(const float* distances, const float* rms_radii, const float* max_radii, int count,
                  ProbeCriteria criteria, int32_t* out) {
  int selected_count = 0;
  Ints index = iota<Ints>();
  for (int i = 0; i < count; i += kLaneCount, index += kLaneCount) {
    const Floats max_radius = load(max_radii + i);
    const Floats probe_radius =
        min(criteria.probe_bound + criteria.radius_factor * load(rms_radii + i),
            criteria.max_distance + max_radius);
    const Floats ball_radius =
        max_radius >= criteria.min_checked_radius ? kRadiusTolerance * max_radius : Floats{};
    const Floats threshold = min(max(probe_radius, ball_radius), splat<Floats>(1e18f));
    selected_count += compress_store_at_most(out + selected_count, index, load(distances + i),
                                             threshold * threshold);
  }
  return selected_count;
}

}  // namespace

const knn::Kernels knn_kernels = {
    .center_row = center_row,
    .convert_to_float64 = convert_to_float64,
    .compute_squared_distance = compute_squared_distance,
    .compute_dot = compute_dot,
    .quantize_to_int16 = quantize_to_int16,
    .project = project,
    .scan_list = scan_list,
    .find_nearest_centroid = find_nearest_centroid,
    .find_min = find_min,
    .find_other_class_min = find_other_class_min,
    .bound_kth_smallest = bound_kth_smallest,
    .select_at_most = select_at_most,
    .select_probes = select_probes,
};

}  // namespace fastbdr::FASTBDR_TARGET
