// The cluster tree: an inverted-file (IVF) index with class-conditional clusters.
//
// In the terms of faiss, it is a PCA pre-transform, an IVF index with a two-level quantizer and
// residual scalar-quantized lists, and refinement by SQ8 codes and then by exact distances.
#pragma once

#include "knn/inverted_lists.h"
#include "knn/sq8_codes.h"

namespace fastbdr::knn {

inline constexpr int kMaxSamples = 1 << 30;
inline constexpr int32_t kMixedLabel = -1;  // the label of a cluster with several classes

// For each cluster, the distances from its decoded centroid to its samples. Padded by one block.
struct ClusterRadii {
  Buffer<float> rms;
  Buffer<float> max;
};

// Immutable after construction, so any number of threads may search it.
struct IVFIndex {
  // `rows` must outlive the index. Inconsistent arguments throw std::invalid_argument.
  IVFIndex(MatrixView rows, std::span<const int32_t> sample_labels, Projection transform,
           const ClusterAssignments& assignments, HeldOutMask held_out,
           InterruptCheck check_interrupt);

  // Returns assignments from which the constructor builds an identical index.
  ClusterAssignments get_assignments() const;
  int32_t cluster_count() const { return lists.list_count(); }
  int32_t coarse_cluster_count() const { return coarse_lists.list_count(); }
  // Excludes the samples and their labels.
  int64_t nbytes() const;

  MatrixView samples;
  std::vector<int32_t> labels;
  int32_t class_count;
  Projection projection;
  std::vector<double> inverse_norms;  // of the samples, under the cosine metric
  SQ8Codes sq8_codes;

  InvertedLists root;          // one list, of the coarse centroids
  InvertedLists coarse_lists;  // for each coarse cluster, its clusters' centroids
  InvertedLists lists;         // for each cluster, its samples
  ClusterRadii coarse_radii, cluster_radii;
  Buffer<int32_t> cluster_labels;   // padded by one block
  std::vector<int32_t> sample_ids;  // for each entry of `lists`
};

}  // namespace fastbdr::knn
