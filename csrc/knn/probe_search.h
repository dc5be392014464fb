// The approximate search. It probes the inverted lists that are likely to hold a neighbor, so the
// number of probes (nprobe in faiss) adapts to each query.
#pragma once

#include "knn/refine.h"

namespace fastbdr::knn {

// The search parameters that are calibrated on held-out samples.
//
// D is the distance from the query to a centroid, D₁ the minimum D on that level, R the cluster's
// RMS radius, and T the k-th smallest estimated distance to a sample so far.
struct CalibratedParameters {
  float coarse_probe_radius_factor;  // a coarse cluster is probed if D − factor × R ≤ D₁
  float probe_radius_factor;         // a cluster is probed if D − factor × R ≤ (T + D₁) / 2
  float rerank_ratio;                // a sample is a candidate if its estimate ≤ ratio × T
  float early_exit_ratio;  // the nearest cluster's label wins if all other classes' D > ratio × D₁
};

// Adds safeguards for rare samples and unusual queries, which the calibration does not cover.
struct SearchParameters : CalibratedParameters {
  // If finite, enables the radius check: a cluster is also probed if its bounding ball contains the
  // query and is this many times as large as the nearest cluster, as it may hold an outlier. Coarse
  // clusters are checked at any size.
  float radius_check_ratio = kInfinity<float>;
  bool exact_fallback = false;  // whether an out-of-distribution query gets the exact search
};

// One query at a time; the buffers are reused.
class ProbeSearch {
 public:
  // Starts a query: computes its distances to the centroids. Precedes all calls below.
  void scan_centroids(const IVFIndex& index, const float* point,
                      const SearchParameters& parameters);

  // Omits one entry of the inverted lists from this query's candidates.
  void exclude_entry(int32_t entry) { excluded_entry_ = entry; }

  // Whether the query is far outside the nearest cluster, or its `quantization_error` is too large
  // to rank that cluster's samples.
  bool is_out_of_distribution(float quantization_error) const;
  // Whether the nearest cluster's label can be returned without a probe.
  bool can_exit_early();
  // Returns the distance to the nearest centroid of another class, divided by D₁.
  float compute_other_class_ratio() const;
  int32_t nearest_label() const { return labels_[nearest_.index]; }

  enum class Mode { kNeighbors, kVote, kInitialBound };  // the last initializes an exact search
  enum class Status {
    kHasCandidates,
    kUnanimous,  // only for kVote: all clusters to probe have the same label
    kFailed,     // the probed coarse clusters hold fewer than k samples
  };
  // Probes clusters, and collects the candidates for the k nearest samples.
  Status collect_candidates(int k, Mode mode);

  std::span<Candidate> candidates() { return {candidates_.data(), candidate_count_}; }
  // Returns the maximum estimate of a candidate.
  float get_candidate_threshold() const { return get_candidate_threshold(kth_estimate_.value()); }
  // Returns the estimate below which a candidate is among the k nearest without refinement.
  float get_accept_threshold() const;
  int64_t distance_count() const { return distance_count_; }

  // Returns the minimum parameters that find `candidate`, given T² as `kth_estimate`.
  // scan_centroids must have probed every coarse cluster.
  CalibratedParameters compute_required_parameters(const Candidate& candidate,
                                                   float kth_estimate) const;

 private:
  void scan_coarse_clusters();
  void scan_clusters(std::span<const int32_t> positions);
  bool uses_radius_check() const { return parameters_.radius_check_ratio < kInfinity<float>; }
  float get_min_checked_radius() const;
  int32_t get_cluster_id(int position) const { return ids_ ? ids_[position] : position; }
  float get_estimate_floor() const;
  float get_candidate_threshold(float kth_estimate) const;

  const Kernels& kernels_ = get_kernels();
  const IVFIndex* index_;
  const float* point_;
  SearchParameters parameters_;
  int32_t excluded_entry_;
  int64_t distance_count_;

  // The clusters of the probed coarse clusters; a position is an index into these arrays. The
  // pointers refer to the gathered buffers, or to the index if it has one coarse cluster.
  int cluster_count_;
  ArgMin nearest_;
  const int32_t *ids_, *labels_;
  const float *rms_radii_, *max_radii_;
  Buffer<float> distances_, coarse_distances_, gathered_rms_radii_, gathered_max_radii_;
  Buffer<int32_t> gathered_ids_, gathered_labels_;

  int k_;
  float squared_rerank_ratio_, estimate_floor_;
  KthSmallest kth_estimate_;
  std::vector<Candidate> candidates_;
  size_t candidate_count_;

  Buffer<int8_t> query_codes_;
  Buffer<float> estimates_, probe_priorities_;
  Buffer<int32_t> selected_clusters_, probe_batch_, selected_estimates_;

  // The source of one block of `estimates_`: estimate i belongs to entry i + entry_offset.
  struct BlockSource {
    int32_t cluster, entry_offset;
  };
  std::vector<BlockSource> block_sources_;
  int max_blocks_per_list_;
};

}  // namespace fastbdr::knn
