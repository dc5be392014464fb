#include "knn/ivf_index.h"

#include <cmath>

#include "knn/checks.h"

namespace fastbdr::knn {
namespace {

constexpr int kMaxUnquantizedDimensions = 4;  // up to here, float32 is no larger than a code

// Accumulates the squared distances from a centroid to the samples of its cluster.
class RadiusAccumulator {
 public:
  void add(const PointMatrix& points, std::span<const int32_t> samples, const float* centroid) {
    const std::vector<double> float64_centroid(centroid, centroid + points.width());
    for (const int32_t sample : samples) {
      const double squared_distance = compute_squared_distance_(
          float64_centroid.data(), points[sample], DType::kFloat32, points.width(), 1, centroid);
      sum_ += squared_distance;
      max_ = std::max(max_, squared_distance);
    }
    count_ += samples.size();
  }

  int64_t count() const { return count_; }
  double rms_radius() const { return std::sqrt(sum_ / count_); }

  void append_to(ClusterRadii& radii, float centroid_error) const {
    radii.rms.push_back(std::hypot(rms_radius(), centroid_error) + 1e-17);  // used as a divisor
    radii.max.push_back(std::sqrt(max_) * 1.00001 + centroid_error);
  }

 private:
  decltype(Kernels::compute_squared_distance) compute_squared_distance_ =
      get_kernels().compute_squared_distance;
  double sum_ = 0, max_ = 0;
  int64_t count_ = 0;
};

// Counts the samples in clusters that are small relative to their centroid's quantization error.
// A few outliers, or widely separated clusters, make that true of most samples.
int64_t count_unresolved_samples(const InvertedLists& level,
                                 std::span<const RadiusAccumulator> clusters) {
  int64_t count = 0;
  for (int32_t i = 0; i < std::ssize(clusters); ++i) {
    const float error = level.quantization_error(level.find_list(i));
    if (clusters[i].rms_radius() < 5 * error) count += clusters[i].count();
  }
  return count;
}

// Renumbers the clusters so that those of each coarse cluster are consecutive.
ClusterAssignments sort_by_coarse_cluster(ClusterAssignments assignments) {
  check_length("coarse_cluster_ids", assignments.coarse_cluster_ids,
               Partition(assignments.cluster_ids).count());
  const Partition coarse_clusters(assignments.coarse_cluster_ids);
  std::vector<int32_t> new_ids(assignments.coarse_cluster_ids.size());
  for (int32_t coarse = 0, next_id = 0; coarse < coarse_clusters.count(); ++coarse) {
    for (const int32_t cluster : coarse_clusters[coarse]) new_ids[cluster] = next_id++;
  }
  for (int32_t& cluster : assignments.cluster_ids) cluster = new_ids[cluster];
  std::ranges::sort(assignments.coarse_cluster_ids);
  return assignments;
}

}  // namespace

IVFIndex::IVFIndex(MatrixView rows, std::span<const int32_t> sample_labels, Projection transform,
                   const ClusterAssignments& assignments, HeldOutMask held_out,
                   InterruptCheck check_interrupt)
    : samples(rows),
      labels(sample_labels.begin(), sample_labels.end()),
      class_count(Partition(labels).count()),
      projection(std::move(transform)) {
  check_length("labels", labels, samples.row_count);
  check_length("cluster_ids", assignments.cluster_ids, samples.row_count);
  check_length("held_out", held_out, samples.row_count);
  const PointMatrix points = projection.apply(samples, check_interrupt);
  sq8_codes = SQ8Codes(samples, projection, check_interrupt);
  if (projection.is_cosine()) {
    Buffer<double> row(samples.dimensions);
    for (int64_t sample = 0; sample < samples.row_count; ++sample) {
      inverse_norms.push_back(projection.load_row(samples, sample, row.data()));
    }
  }

  const ClusterAssignments sorted = sort_by_coarse_cluster(assignments);
  const Partition clusters(sorted.cluster_ids), coarse_clusters(sorted.coarse_cluster_ids);
  const Partition root_cluster(std::vector<int32_t>(coarse_clusters.count(), 0));
  const PointMatrix centroids = compute_centroids(points, clusters, held_out);
  const PointMatrix coarse_centroids = compute_centroids(centroids, coarse_clusters, {});

  std::vector<RadiusAccumulator> cluster_stats(clusters.count());
  std::vector<RadiusAccumulator> coarse_stats(coarse_clusters.count());
  parallel_for_dynamic(coarse_clusters.count(), 1, check_interrupt, [&](int64_t coarse, int64_t) {
    for (const int32_t cluster : coarse_clusters[coarse]) {
      cluster_stats[cluster].add(points, clusters[cluster], centroids[cluster]);
      coarse_stats[coarse].add(points, clusters[cluster], coarse_centroids[coarse]);
    }
  });

  const int dimensions = projection.point_dimensions();
  const auto build_level = [&](const PointMatrix& list_centroids, const PointMatrix& entries,
                               const Partition& partition,
                               std::span<const RadiusAccumulator> entry_stats) {
    if (dimensions > kMaxUnquantizedDimensions) {
      InvertedLists quantized(list_centroids, entries, partition, check_interrupt);
      const int64_t unresolved_count = count_unresolved_samples(quantized, entry_stats);
      if (unresolved_count <= samples.row_count / 16) return quantized;
    }
    return InvertedLists(entries, partition, dimensions);
  };
  lists = build_level(centroids, points, clusters, {});
  coarse_lists = build_level(coarse_centroids, centroids, coarse_clusters, cluster_stats);
  root = build_level(compute_centroids(coarse_centroids, root_cluster, {}), coarse_centroids,
                     root_cluster, coarse_stats);

  for (int32_t coarse = 0; coarse < coarse_clusters.count(); ++coarse) {
    coarse_stats[coarse].append_to(coarse_radii, root.quantization_error(0));
    for (const int32_t cluster : coarse_clusters[coarse]) {
      const std::span<const int32_t> members = clusters[cluster];
      const int32_t label = labels[members.front()];
      const bool is_pure =
          std::ranges::all_of(members, [&](int32_t sample) { return labels[sample] == label; });
      cluster_labels.push_back(is_pure ? label : kMixedLabel);
      sample_ids.insert(sample_ids.end(), members.begin(), members.end());
      cluster_stats[cluster].append_to(cluster_radii, coarse_lists.quantization_error(coarse));
    }
  }
  const auto pad = [](auto&... arrays) { (arrays.resize(arrays.size() + kBlockSize), ...); };
  pad(coarse_radii.rms, coarse_radii.max, cluster_radii.rms, cluster_radii.max, cluster_labels);
  sample_ids.shrink_to_fit();
}

ClusterAssignments IVFIndex::get_assignments() const {
  ClusterAssignments assignments = {std::vector<int32_t>(samples.row_count), {}};
  for (int32_t cluster = 0; cluster < cluster_count(); ++cluster) {
    assignments.coarse_cluster_ids.push_back(coarse_lists.find_list(cluster));
    for (int32_t i = 0; i < lists.list_size(cluster); ++i) {
      assignments.cluster_ids[sample_ids[lists.first_entry(cluster) + i]] = cluster;
    }
  }
  return assignments;
}

int64_t IVFIndex::nbytes() const {
  return projection.nbytes() + sq8_codes.nbytes() + root.nbytes() + coarse_lists.nbytes() +
         lists.nbytes() +
         count_bytes(inverse_norms, coarse_radii.rms, coarse_radii.max, cluster_radii.rms,
                     cluster_radii.max, cluster_labels, sample_ids);
}

}  // namespace fastbdr::knn
