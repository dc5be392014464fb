// The exact search, by branch and bound. The projection never increases a distance and every code
// has an error bound, so the estimates prune nearly all samples. The rest get exact distances.
#pragma once

#include "knn/probe_search.h"

namespace fastbdr::knn {

// One batch of queries at a time; the buffers are reused.
class ExactSearch {
 public:
  struct Result {
    std::vector<Candidate> neighbors;  // the k nearest, sorted
    KthSmallest kth_estimate;
    int64_t distance_count;
  };

  // Scans each list for all queries while its codes are in the cache.
  void run(const IVFIndex& index, std::span<const Query> queries, int k);
  const Result& result(size_t query) const { return states_[query].result; }

 private:
  struct QueryState {
    Result result;  // `neighbors` is a max-heap during the search
    Query query;
    float distance_bound;  // on the distance from the query's point to a neighbor's
    float error_bound;     // on the error of the candidates' estimated distances, not squared
    std::vector<Candidate> candidates;
    Buffer<float> coarse_distances, cluster_distances;
    float coarse_error, cluster_error;  // the error bounds of those distances
  };

  void initialize_state(QueryState& state);
  void scan_coarse_cluster(int32_t coarse, std::span<QueryState> states);
  void scan_cluster(int32_t cluster, QueryState& state);
  void refine_candidates(QueryState& state);

  const Kernels& kernels_ = get_kernels();
  const IVFIndex* index_;
  size_t k_;
  std::vector<QueryState> states_;
  std::vector<QueryState*> active_states_;  // those that did not prune the current coarse cluster
  ProbeSearch probe_search_;
  Buffer<double> float64_query_;
  Buffer<int8_t> query_codes_;
  Buffer<float> estimates_;
  Buffer<int32_t> selected_estimates_;
};

}  // namespace fastbdr::knn
