#include "knn/clustering.h"

#include <cmath>
#include <numeric>
#include <random>

#include "knn/checks.h"
#include "knn/kernels.h"

namespace fastbdr::knn {
namespace {

constexpr int kIterationCount = 12;
constexpr int kMaxPointsPerCentroid = 256;  // k-means trains on a subsample of this size
constexpr int kMaxKMeansDepth = 16;  // deeper levels bisect, which bounds unbalanced recursion
// Up to this many clusters, a flat scan of the centroids is faster than a coarse level.
constexpr int kMaxFlatClusterCount = 768;

using Indices = std::vector<int32_t>;

// Returns the items that are not held out, or all items if every one is.
Indices exclude_held_out(std::span<const int32_t> items, HeldOutMask held_out) {
  Indices remaining;
  for (const int32_t item : items) {
    if (held_out.empty() || !held_out[item]) remaining.push_back(item);
  }
  return remaining.empty() ? Indices(items.begin(), items.end()) : remaining;
}

// Lloyd's k-means with random initial centroids. Empty clusters are dropped.
std::vector<Indices> run_k_means(const PointMatrix& points, const Indices& items, int cluster_count,
                                 HeldOutMask held_out) {
  const int width = points.width();
  Indices training_items = exclude_held_out(items, held_out);
  std::mt19937_64 generator(items.front());
  for (size_t i = 1; i < training_items.size(); ++i) {
    std::swap(training_items[i], training_items[generator() % (i + 1)]);
  }
  cluster_count = std::min<size_t>(cluster_count, training_items.size());
  training_items.resize(
      std::min<size_t>(training_items.size(), cluster_count * kMaxPointsPerCentroid));

  Buffer<float> centroids(width * kMaxCentroids);
  const auto assign = [&, find_nearest = get_kernels().find_nearest_centroid](int32_t item) {
    return find_nearest(points[item], width, centroids.data(), cluster_count);
  };
  for (int cluster = 0; cluster < cluster_count; ++cluster) {
    const float* point = points[training_items[cluster]];
    for (int i = 0; i < width; ++i) centroids[i * kMaxCentroids + cluster] = point[i];
  }
  std::ranges::sort(training_items);  // for sequential memory access
  for (int iteration = 0; iteration < kIterationCount; ++iteration) {
    PointMatrix sums(cluster_count, width);
    int sizes[kMaxCentroids] = {};
    for (const int32_t item : training_items) {
      const int cluster = assign(item);
      std::transform(points[item], points[item] + width, sums[cluster], sums[cluster], std::plus());
      ++sizes[cluster];
    }
    for (int cluster = 0; cluster < cluster_count; ++cluster) {
      for (int i = 0; i < width && sizes[cluster]; ++i) {
        centroids[i * kMaxCentroids + cluster] = sums[cluster][i] / sizes[cluster];
      }
    }
  }

  std::vector<Indices> clusters(cluster_count);
  for (const int32_t item : items) clusters[assign(item)].push_back(item);
  std::erase(clusters, Indices{});
  return clusters;
}

// Splits `items` into clusters of about `target_size`, or into larger ones for the next depth.
std::vector<Indices> split_cluster(const PointMatrix& points, const Indices& items, int target_size,
                                   int depth, HeldOutMask held_out) {
  int64_t count = (items.size() + target_size / 2) / target_size;
  if (count > kMaxCentroids) count = std::min<int64_t>(kMaxCentroids, ceil_div(count, 32));
  if (depth < kMaxKMeansDepth) {
    std::vector<Indices> clusters = run_k_means(points, items, count, held_out);
    if (clusters.size() > 1) return clusters;
  }
  const auto middle = items.begin() + items.size() / 2;
  return {Indices(items.begin(), middle), Indices(middle, items.end())};
}

// Splits `clusters` until each has about `target_size` items. Returns each item's cluster id.
Indices run_hierarchical_k_means(const PointMatrix& points, std::vector<Indices> clusters,
                                 int target_size, HeldOutMask held_out,
                                 InterruptCheck check_interrupt) {
  for (int depth = 0;; ++depth) {
    const size_t max_size = depth == 0 ? 3 * target_size / 2 : 5 * target_size / 2;
    std::vector<std::vector<Indices>> splits(clusters.size());
    parallel_for_dynamic(clusters.size(), 1, check_interrupt, [&](int64_t i, int64_t) {
      if (clusters[i].size() > max_size) {
        splits[i] = split_cluster(points, clusters[i], target_size, depth, held_out);
      } else {
        splits[i].push_back(std::move(clusters[i]));
      }
    });
    const size_t previous_count = clusters.size();
    clusters.clear();
    for (auto& split : splits) std::ranges::move(split, std::back_inserter(clusters));
    if (clusters.size() == previous_count) break;
  }
  Indices cluster_ids(points.count());
  for (size_t cluster = 0; cluster < clusters.size(); ++cluster) {
    for (const int32_t item : clusters[cluster]) cluster_ids[item] = cluster;
  }
  return cluster_ids;
}

}  // namespace

Partition::Partition(std::span<const int32_t> cluster_ids) : items_(cluster_ids.size()) {
  check_argument(!cluster_ids.empty(), "labels and cluster ids must not be empty");
  const auto [min_id, max_id] = std::ranges::minmax(cluster_ids);
  const auto check_contiguous = [&](bool is_contiguous) {
    check_argument(is_contiguous, "labels and cluster ids must be contiguous from 0, got ",
                   cluster_ids.size(), " values from ", min_id, " to ", max_id, " with gaps");
  };
  check_contiguous(min_id >= 0 && max_id < std::ssize(cluster_ids));
  offsets_.resize(max_id + 2);
  for (const int32_t cluster : cluster_ids) ++offsets_[cluster + 1];
  check_contiguous(std::ranges::count(offsets_, 0) == 1);
  std::partial_sum(offsets_.begin(), offsets_.end(), offsets_.begin());
  Indices cursors = offsets_;
  for (size_t item = 0; item < items_.size(); ++item) items_[cursors[cluster_ids[item]]++] = item;
}

PointMatrix compute_centroids(const PointMatrix& points, const Partition& clusters,
                              HeldOutMask held_out) {
  const int width = points.width();
  PointMatrix centroids(clusters.count(), width);
  for (int32_t cluster = 0; cluster < clusters.count(); ++cluster) {
    const Indices items = exclude_held_out(clusters[cluster], held_out);
    std::vector<double> sum(width);
    for (const int32_t item : items) {
      for (int i = 0; i < width; ++i) sum[i] += points[item][i];
    }
    for (int i = 0; i < width; ++i) centroids[cluster][i] = sum[i] / items.size();
  }
  return centroids;
}

ClusterAssignments train_clusters(const PointMatrix& points, std::span<const int32_t> labels,
                                  HeldOutMask held_out, InterruptCheck check_interrupt) {
  check_length("labels", labels, points.count());
  check_length("held_out", held_out, points.count());
  const int target_size = std::clamp<int>(std::sqrt(points.count()) / 2, 32, 128);
  const Partition classes(labels);
  std::vector<Indices> clusters(1);  // the first collects the small classes
  for (int32_t label = 0; label < classes.count(); ++label) {
    const bool is_small = std::ssize(classes[label]) < target_size / 2;
    Indices& cluster = is_small ? clusters.front() : clusters.emplace_back();
    cluster.insert(cluster.end(), classes[label].begin(), classes[label].end());
  }
  std::erase(clusters, Indices{});

  ClusterAssignments assignments;
  assignments.cluster_ids =
      run_hierarchical_k_means(points, std::move(clusters), target_size, held_out, check_interrupt);
  const PointMatrix centroids =
      compute_centroids(points, Partition(assignments.cluster_ids), held_out);
  Indices all_clusters(centroids.count());
  std::iota(all_clusters.begin(), all_clusters.end(), 0);
  const size_t cluster_count = all_clusters.size();
  const int coarse_size =
      cluster_count <= kMaxFlatClusterCount ? cluster_count : std::sqrt(cluster_count);
  assignments.coarse_cluster_ids =
      run_hierarchical_k_means(centroids, {all_clusters}, coarse_size, {}, check_interrupt);
  return assignments;
}

}  // namespace fastbdr::knn
