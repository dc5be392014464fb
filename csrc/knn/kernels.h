// The index's inner loops, compiled once per instruction set.
//
// Float arrays that the index owns are padded to a multiple of kBlockSize: points with zeros,
// squared distances with infinities. The caller's rows are never read past their end.
#pragma once

#include "cpu/isa.h"
#include "knn/matrix.h"

namespace fastbdr::knn {

inline constexpr int kPanelSize = 32;       // principal components that are stored together
inline constexpr int kMaxCentroids = 64;    // in one run of k-means
inline constexpr float kInt16Norm = 32767;  // the norm of a unit vector quantized to int16
inline constexpr int kMaxCode = 63;         // residual codes are in [−kMaxCode, kMaxCode]
inline constexpr int kCodeZeroPoint = 64;   // added to a code to store it unsigned
inline constexpr int kWidthMultiple = 8;    // a point's width is a multiple of this

// One inverted list. Entry i decodes to `centroid + scales[i] × codes[i]`, unless `points` is set.
struct ListView {
  const float* points;  // [block][width][entry in block]; replaces the next four
  const float* centroid;
  const uint8_t* codes;        // [block][width / 4][entry in block][4]
  const uint16_t* scales;      // bfloat16
  const float* squared_norms;  // of the decoded residuals
  int size;
  int width;
};

// With D the distance (not squared) from the query to its centroid, a cluster is probed if
//   D ≤ min(probe_bound + radius_factor × rms_radius, max_distance + max_radius), or if
//   max_radius ≥ min_checked_radius and D ≤ kRadiusTolerance × max_radius (the radius check).
struct ProbeCriteria {
  float probe_bound, radius_factor, max_distance, min_checked_radius;
};
// Enlarges a bounding ball so that it also contains the queries near its outermost samples.
inline constexpr float kRadiusTolerance = 1.05f;

struct ArgMin {
  float distance;
  int index;
};

struct Kernels {
  // out = (row − mean) × scale. Returns the squared norm of `out`. `mean` is float64 for a float64
  // row, and otherwise float32.
  float (*center_row)(const void* row, DType, int dimensions, const void* mean, float scale,
                      float* out);
  void (*convert_to_float64)(const void* row, DType, int dimensions, double* out);
  // Returns ‖query − row × factor‖², and prefetches `next_row`.
  double (*compute_squared_distance)(const double* query, const void* row, DType, int dimensions,
                                     double factor, const void* next_row);
  // Returns the dot product of two padded rows, and prefetches `next_row`.
  int32_t (*compute_dot)(const int16_t* query, const int8_t* row, int dimensions,
                         const int8_t* next_row);

  // out = round(values × factor). `count` is padded.
  void (*quantize_to_int16)(const float* values, int count, float factor, int16_t* out);
  // out[i] = factors[i] × rows[i] · components, laid out [panel][dimensions / 2][component][2].
  void (*project)(const int16_t* rows, const float* factors, int count, int dimensions,
                  const int16_t* components, int width, float* out);

  // Writes the squared distance from `point` to each entry. The point's residual is quantized into
  // `query_codes` first; the result is a bound on that quantization error.
  float (*scan_list)(const ListView&, const float* point, int8_t* query_codes, float* distances);
  // `centroids` is laid out [width][kMaxCentroids].
  int (*find_nearest_centroid)(const float* point, int width, const float* centroids, int count);

  ArgMin (*find_min)(const float* distances, int count);
  // Returns the minimum of the distances whose label differs from `label`.
  float (*find_other_class_min)(const float* distances, const int32_t* labels, int count,
                                int32_t label);
  // Returns an upper bound on the k-th smallest distance, which is tight for a small k.
  float (*bound_kth_smallest)(const float* distances, int count, int k);

  // Stream compaction: these write indices to the padded array `out`, and return their count.
  // Selects the distances that are at most the finite `threshold`.
  int (*select_at_most)(const float* distances, int count, float threshold, int32_t* out);
  // Selects the clusters that meet the criteria.
  int (*select_probes)(const float* distances, const float* rms_radii, const float* max_radii,
                       int count, ProbeCriteria, int32_t* out);
};

}  // namespace fastbdr::knn

namespace fastbdr {
FASTBDR_PER_INTEGER_ISA(extern const knn::Kernels knn_kernels;)

namespace knn {
inline const Kernels& get_kernels() { return FASTBDR_SELECT_INTEGER(knn_kernels); }
}  // namespace knn
}  // namespace fastbdr
