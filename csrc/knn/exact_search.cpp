#include "knn/exact_search.h"

namespace fastbdr::knn {
namespace {

// A cheap probe search gives the initial distance bound. A tighter bound prunes more samples.
constexpr SearchParameters kInitialBoundParameters = {{.coarse_probe_radius_factor = 0.2f,
                                                       .probe_radius_factor = 0.2f,
                                                       .rerank_ratio = 1,
                                                       .early_exit_ratio = 0}};
constexpr size_t kMaxPendingCandidates = 2048;
constexpr float kUnbounded = 1e18f;  // its square is finite

float square(float x) { return x * x; }

}  // namespace

void ExactSearch::run(const IVFIndex& index, std::span<const Query> queries, int k) {
  index_ = &index;
  k_ = k;
  ensure_size(query_codes_, index.projection.stride());
  ensure_size(estimates_, index.lists.max_list_size() + kBlockSize);
  ensure_size(selected_estimates_, index.lists.max_list_size() + 2 * kBlockSize);
  const std::span states(ensure_size(states_, queries.size()), queries.size());
  for (size_t i = 0; i < queries.size(); ++i) {
    states[i].query = queries[i];
    initialize_state(states[i]);
  }
  for (int32_t coarse = 0; coarse < index.coarse_cluster_count(); ++coarse) {
    scan_coarse_cluster(coarse, states);
  }
  for (QueryState& state : states) {
    refine_candidates(state);
    std::sort_heap(state.result.neighbors.begin(), state.result.neighbors.end());
  }
}

void ExactSearch::initialize_state(QueryState& state) {
  const Query& query = state.query;
  const int coarse_count = index_->coarse_cluster_count();
  state.result.neighbors.clear();
  state.result.kth_estimate.reset(k_);
  state.candidates.clear();
  state.distance_bound = kUnbounded;
  state.error_bound = 0;

  probe_search_.scan_centroids(*index_, query.point, kInitialBoundParameters);
  probe_search_.collect_candidates(k_, ProbeSearch::Mode::kInitialBound);
  state.result.distance_count =
      query.distance_count + probe_search_.distance_count() + coarse_count;
  if (const std::span initial = probe_search_.candidates(); initial.size() >= k_) {
    ExactDistanceComputer(*index_, query, float64_query_).rerank(initial, k_);
    state.distance_bound =
        index_->projection.bound_point_distance(initial[k_ - 1].distance, query.norm);
    state.result.distance_count += initial.size();
  }

  ensure_size(state.cluster_distances, index_->coarse_lists.max_list_size() + kBlockSize);
  float* distances = ensure_size(state.coarse_distances, coarse_count + kBlockSize);
  state.coarse_error =
      kernels_.scan_list(index_->root[0], query.point, query_codes_.data(), distances);
}

void ExactSearch::scan_coarse_cluster(int32_t coarse, std::span<QueryState> states) {
  const ListView centroids = index_->coarse_lists[coarse];
  active_states_.clear();
  for (QueryState& state : states) {
    const float max_distance =
        state.distance_bound + state.coarse_error + index_->coarse_radii.max[coarse];
    if (state.coarse_distances[coarse] > square(max_distance)) continue;
    state.cluster_error = kernels_.scan_list(centroids, state.query.point, query_codes_.data(),
                                             state.cluster_distances.data());
    state.result.distance_count += centroids.size;
    active_states_.push_back(&state);
  }
  for (int i = 0; i < centroids.size && !active_states_.empty(); ++i) {
    const int32_t cluster = index_->coarse_lists.first_entry(coarse) + i;
    const float radius = index_->cluster_radii.max[cluster];
    for (QueryState* state : active_states_) {
      const float max_distance = state->distance_bound + state->cluster_error + radius;
      if (state->cluster_distances[i] <= square(max_distance)) scan_cluster(cluster, *state);
    }
  }
}

void ExactSearch::scan_cluster(int32_t cluster, QueryState& state) {
  const ListView list = index_->lists[cluster];
  const float error_bound =
      kernels_.scan_list(list, state.query.point, query_codes_.data(), estimates_.data()) +
      index_->lists.quantization_error(cluster);
  state.result.distance_count += list.size;
  const int selected_count = kernels_.select_at_most(estimates_.data(), list.size,
                                                     square(state.distance_bound + error_bound),
                                                     selected_estimates_.data());
  if (selected_count == 0) return;

  state.error_bound = max(state.error_bound, error_bound);
  const int32_t first_entry = index_->lists.first_entry(cluster);
  for (const int32_t i : std::span(selected_estimates_.data(), selected_count)) {
    state.candidates.push_back({estimates_[i], cluster, first_entry + i});
    state.result.kth_estimate.push(estimates_[i]);
  }
  if (state.candidates.size() >= kMaxPendingCandidates) refine_candidates(state);
}

void ExactSearch::refine_candidates(QueryState& state) {
  // The k lowest estimates go first: they tighten the bound, which prunes many of the others.
  std::ranges::partition(state.candidates, [&](const Candidate& candidate) {
    return candidate.estimate <= state.result.kth_estimate.value();
  });
  std::vector<Candidate>& heap = state.result.neighbors;
  const auto is_within_bound = [&](const Candidate& candidate) {
    return candidate.estimate <= square(state.distance_bound + state.error_bound);
  };
  const auto update_heap = [&](const Candidate& candidate) {
    ++state.result.distance_count;
    if (heap.size() == k_) {
      if (!(candidate < heap.front())) return;
      std::pop_heap(heap.begin(), heap.end());
      heap.pop_back();
    }
    heap.push_back(candidate);
    std::push_heap(heap.begin(), heap.end());
    if (heap.size() < k_) return;
    state.distance_bound = min(state.distance_bound, index_->projection.bound_point_distance(
                                                         heap.front().distance, state.query.norm));
  };
  ExactDistanceComputer(*index_, state.query, float64_query_)
      .refine_if(state.candidates, is_within_bound, update_heap);
  state.candidates.clear();
  state.error_bound = 0;
}

}  // namespace fastbdr::knn
