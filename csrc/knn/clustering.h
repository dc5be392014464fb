// Trains the index's quantizer with hierarchical k-means: samples into clusters, and clusters into
// coarse clusters.
#pragma once

#include <span>

#include "knn/dynamic_schedule.h"
#include "knn/matrix.h"

namespace fastbdr::knn {

// Item indices grouped by cluster, in compressed sparse row layout. No cluster is empty.
class Partition {
 public:
  // `cluster_ids` holds each item's cluster. The ids must be contiguous from 0.
  explicit Partition(std::span<const int32_t> cluster_ids);

  int32_t count() const { return offsets_.size() - 1; }
  std::span<const int32_t> operator[](int32_t cluster) const {
    return {items_.data() + offsets_[cluster], items_.data() + offsets_[cluster + 1]};
  }

 private:
  std::vector<int32_t> items_, offsets_;
};

// Held-out points are assigned to clusters but excluded from the centroids, so that they can serve
// as calibration queries. An empty mask holds out no point.
using HeldOutMask = std::span<const uint8_t>;

PointMatrix compute_centroids(const PointMatrix& points, const Partition& clusters,
                              HeldOutMask held_out);

struct ClusterAssignments {
  std::vector<int32_t> cluster_ids;         // one for each sample
  std::vector<int32_t> coarse_cluster_ids;  // one for each cluster
};

// Clusters each class separately. Classes smaller than half a cluster are clustered together.
ClusterAssignments train_clusters(const PointMatrix& points, std::span<const int32_t> labels,
                                  HeldOutMask held_out, InterruptCheck check_interrupt);

}  // namespace fastbdr::knn
