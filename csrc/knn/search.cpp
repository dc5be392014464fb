#include "knn/search.h"

#include <cmath>
#include <cstring>

#include "knn/exact_search.h"

namespace fastbdr::knn {
namespace {

using Mode = ProbeSearch::Mode;
using Status = ProbeSearch::Status;

constexpr int kMaxBatchSize = 64;               // queries in one task
constexpr int kMaxNeighborsPerBatch = 1 << 16;  // bounds each thread's scratch memory
// The fraction of a squared distance that the projection must retain for a query to be in
// distribution. The components are chosen to retain about half.
constexpr double kMinRetainedFraction = 0.3;
// The same for a vote that the calibration has found accurate in the projected space alone.
constexpr double kMinUnrefinedRetainedFraction = 0.1;

int32_t get_label(const IVFIndex& index, const Candidate& candidate) {
  const int32_t label = index.cluster_labels[candidate.cluster];
  return label != kMixedLabel ? label : index.labels[index.sample_ids[candidate.entry]];
}

// One thread's searches and scratch buffers.
class SearchContext {
 public:
  static SearchContext& get_thread_local() {
    thread_local SearchContext context;
    return context;
  }

  // Projects at most kMaxBatchSize rows. The result is valid until the next call.
  std::span<Query> project_queries(const IVFIndex& index, const MatrixView& rows, int64_t begin,
                                   int64_t end) {
    const int stride = index.projection.stride();
    float* points = ensure_size(points_, kMaxBatchSize * stride);
    for (int64_t first = begin; first < end; first += Projection::kTileRows) {
      const int count = std::min<int64_t>(Projection::kTileRows, end - first);
      float norms[Projection::kTileRows];
      index.projection.apply(rows, first, count, points + (first - begin) * stride, norms);
      for (int i = 0; i < count; ++i) {
        const int64_t offset = first - begin + i;
        queries_[offset] = {&rows, first + i, points + offset * stride, norms[i]};
      }
    }
    return {queries_, size_t(end - begin)};
  }

  // Returns the most frequent label. Writes the vote fractions to `probabilities` unless null.
  int32_t compute_majority_vote(const IVFIndex& index, std::span<const Candidate> neighbors,
                                double* probabilities) {
    int32_t* counts = ensure_size(vote_counts_, index.class_count);
    int32_t best = get_label(index, neighbors.front());
    for (const Candidate& neighbor : neighbors) {
      const int32_t label = get_label(index, neighbor), count = ++counts[label];
      best = count > counts[best] || (count == counts[best] && label < best) ? label : best;
      if (probabilities) probabilities[label] = double(count) / neighbors.size();
    }
    for (const Candidate& neighbor : neighbors) counts[get_label(index, neighbor)] = 0;
    return best;
  }

  // Moves the `count` nearest candidates to the front, and returns the number of distances
  // computed. Exact distances go to the candidates that the SQ8 codes leave ambiguous; under
  // Mode::kNeighbors also to the `count` nearest, which are then sorted.
  int64_t refine(const IVFIndex& index, const Query& query, std::span<Candidate> candidates,
                 size_t count, Mode mode) {
    const bool is_vote = mode == Mode::kVote;
    int64_t distance_count = 0;
    if (!index.sq8_codes.empty() && candidates.size() > count) {
      distance_count += candidates.size();
      const float error_bound = sort_by_sq8_distance(index, query, candidates);
      const float reject_above = candidates[count - 1].estimate + error_bound;
      const float accept_below = candidates[count].estimate - error_bound;
      while (candidates.back().estimate > reject_above) {
        candidates = candidates.first(candidates.size() - 1);
      }
      for (; is_vote && count > 0 && candidates.front().estimate < accept_below; --count) {
        candidates = candidates.subspan(1);
      }
    }
    if (is_vote && (count == 0 || candidates.size() == count)) return distance_count;
    ExactDistanceComputer(index, query, float64_query_).rerank(candidates, count);
    return distance_count + candidates.size();
  }

  // Runs the probe search. Under `exact_fallback` it fails if the projection retains too little of
  // the distance to the nearest candidate, as in a subpopulation that varies in other directions.
  Status collect_candidates(const SearchRequest& request, const Query& query, Mode mode) {
    const Status status = probe_search.collect_candidates(request.k, mode);
    const Projection& projection = request.index.projection;
    if (status != Status::kHasCandidates || !request.parameters->exact_fallback ||
        !projection.has_components()) {
      return status;
    }
    Candidate nearest = std::ranges::min(probe_search.candidates(), {}, &Candidate::estimate);
    ExactDistanceComputer(request.index, query, float64_query_).rerank({&nearest, 1}, 1);
    const double scaled_distance = nearest.distance * projection.scale() * projection.scale();
    const bool skips_refinement = request.parameters->rerank_ratio <= 1;
    const double min_fraction =
        skips_refinement ? kMinUnrefinedRetainedFraction : kMinRetainedFraction;
    const bool is_retained =
        probe_search.get_candidate_threshold() >= min_fraction * scaled_distance;
    return is_retained ? status : Status::kFailed;
  }

  ProbeSearch probe_search;
  ExactSearch exact_search;

 private:
  // Replaces the estimates with SQ8 distances. Returns the difference above which the order of two
  // of them is reliable: four standard errors.
  float sort_by_sq8_distance(const IVFIndex& index, const Query& query,
                             std::span<Candidate> candidates) {
    int16_t* quantized = ensure_size(int16_query_, index.projection.padded_dimensions());
    for (Candidate& candidate : candidates) {
      candidate.sample = index.sample_ids[candidate.entry];
      __builtin_prefetch(index.sq8_codes[candidate.sample]);
    }
    const float norm = index.projection.quantize_row(*query.rows, query.row_index, quantized);
    float max_error = 0;
    for (size_t i = 0; i < candidates.size(); ++i) {
      const int32_t next_sample = candidates[std::min(i + 1, candidates.size() - 1)].sample;
      const auto estimate =
          index.sq8_codes.estimate_distance(quantized, norm, candidates[i].sample, next_sample);
      candidates[i].estimate = estimate.squared_distance;
      max_error = max(max_error, estimate.standard_error);
    }
    std::ranges::sort(candidates, {}, &Candidate::estimate);
    return 4 * max_error;
  }

  Buffer<double> float64_query_;
  Buffer<int16_t> int16_query_;
  Buffer<float> points_;
  Query queries_[kMaxBatchSize];
  std::vector<int32_t> vote_counts_;
};

// Calls `try_probe_search` for each query, after its centroid scan. A query for which that returns
// false, or that needs an exact search, goes to `on_exact_result` with the result of one.
void run_queries(const SearchRequest& request, auto try_probe_search, auto on_exact_result) {
  const IVFIndex& index = request.index;
  const auto run_batch = [&](int64_t begin, int64_t end) {
    SearchContext& context = SearchContext::get_thread_local();
    ProbeSearch& probe_search = context.probe_search;
    const std::span<Query> queries = context.project_queries(index, request.queries, begin, end);
    size_t exact_count = 0;
    for (Query query : queries) {
      if (request.parameters && is_finite(query.norm)) {
        probe_search.scan_centroids(index, query.point, *request.parameters);
        if (!request.excluded_entries.empty()) {
          probe_search.exclude_entry(request.excluded_entries[query.row_index]);
        }
        const float error = index.projection.bound_quantization_error(query.norm);
        const bool needs_exact_search =
            request.parameters->exact_fallback && probe_search.is_out_of_distribution(error);
        if (!needs_exact_search && try_probe_search(context, query)) continue;
        query.distance_count = probe_search.distance_count();
      }
      queries[exact_count++] = query;
    }
    if (exact_count == 0) return;
    context.exact_search.run(index, queries.first(exact_count), request.k);
    for (size_t i = 0; i < exact_count; ++i) {
      on_exact_result(context, queries[i], context.exact_search.result(i));
    }
  };
  const int batch_size = std::clamp(kMaxNeighborsPerBatch / request.k, 1, kMaxBatchSize);
  parallel_for_dynamic(request.queries.row_count, batch_size, request.check_interrupt, run_batch);
}

// Moves the k nearest candidates to the front, refining only those whose estimates are ambiguous.
// Returns the number of distances computed.
size_t select_k_nearest(const SearchRequest& request, SearchContext& context, const Query& query) {
  const std::span<Candidate> candidates = context.probe_search.candidates();
  if (std::ssize(candidates) == request.k) return 0;
  const float accept_threshold = context.probe_search.get_accept_threshold();
  const std::span<Candidate> ambiguous = std::ranges::partition(
      candidates,
      [&](const Candidate& candidate) { return candidate.estimate < accept_threshold; });
  const size_t remaining_k = request.k - (candidates.size() - ambiguous.size());
  return context.refine(request.index, query, ambiguous, remaining_k, Mode::kVote);
}

// Copies the rows `ids` into `storage`, which the result refers to.
MatrixView gather_rows(const MatrixView& rows, std::span<const int32_t> ids,
                       Buffer<char>& storage) {
  const int64_t row_bytes = rows.row_bytes();
  storage.resize(ids.size() * row_bytes);
  for (size_t i = 0; i < ids.size(); ++i) {
    std::copy_n(rows.row(ids[i]), row_bytes, &storage[i * row_bytes]);
  }
  return {storage.data(), rows.dtype, std::ssize(ids), rows.dimensions};
}

// Returns each sample's entry in the inverted lists.
std::vector<int32_t> find_entries(const IVFIndex& index, std::span<const int32_t> sample_ids) {
  std::vector<int32_t> all_entries(index.sample_ids.size()), entries;
  for (size_t entry = 0; entry < all_entries.size(); ++entry) {
    all_entries[index.sample_ids[entry]] = entry;
  }
  for (const int32_t id : sample_ids) entries.push_back(all_entries[id]);
  return entries;
}

}  // namespace

void find_neighbors(const SearchRequest& request, double* distances, int64_t* sample_ids) {
  const bool is_cosine = request.index.projection.is_cosine();
  const auto write_result = [&](const Query& query, std::span<const Candidate> neighbors) {
    for (int i = 0; i < request.k; ++i) {
      // For unit vectors, half the squared distance is 1 − cos.
      const double squared = neighbors[i].distance;
      distances[query.row_index * request.k + i] = is_cosine ? squared / 2 : std::sqrt(squared);
      sample_ids[query.row_index * request.k + i] = neighbors[i].sample;
    }
  };
  const auto try_probe_search = [&](SearchContext& context, const Query& query) {
    const Status status = context.collect_candidates(request, query, Mode::kNeighbors);
    if (status == Status::kFailed) return false;
    const std::span<Candidate> candidates = context.probe_search.candidates();
    context.refine(request.index, query, candidates, request.k, Mode::kNeighbors);
    write_result(query, candidates);
    return true;
  };
  run_queries(request, try_probe_search,
              [&](SearchContext&, const Query& query, const ExactSearch::Result& result) {
                write_result(query, result.neighbors);
              });
}

void classify(const SearchRequest& request, const ClassifyOutputs& outputs) {
  const IVFIndex& index = request.index;
  const auto get_probability_row = [&](const Query& query) {
    return outputs.probabilities ? outputs.probabilities + query.row_index * index.class_count
                                 : nullptr;
  };
  const auto write_result = [&](const Query& query, int32_t label, int64_t distance_count) {
    if (outputs.labels) outputs.labels[query.row_index] = label;
    if (outputs.distance_counts) outputs.distance_counts[query.row_index] = distance_count;
    return true;
  };
  const auto try_probe_search = [&](SearchContext& context, const Query& query) {
    ProbeSearch& search = context.probe_search;
    double* probabilities = get_probability_row(query);
    const Status status = search.can_exit_early()
                              ? Status::kUnanimous
                              : context.collect_candidates(request, query, Mode::kVote);
    if (status == Status::kFailed) return false;
    // The first decision level: the clusters have one label.
    if (status == Status::kUnanimous) {
      if (probabilities) probabilities[search.nearest_label()] = 1;
      return write_result(query, search.nearest_label(), search.distance_count());
    }

    // The second level: the samples vote. If one label has a majority in any k of the candidates,
    // no refinement is needed.
    const std::span<Candidate> candidates = search.candidates();
    if (!probabilities) {
      const int32_t majority = context.compute_majority_vote(index, candidates, nullptr);
      const auto has_other_label = [&](const Candidate& candidate) {
        return get_label(index, candidate) != majority;
      };
      if (2 * std::ranges::count_if(candidates, has_other_label) < request.k) {
        return write_result(query, majority, search.distance_count());
      }
    }
    const size_t refined_count = select_k_nearest(request, context, query);
    const int32_t label =
        context.compute_majority_vote(index, candidates.first(request.k), probabilities);
    return write_result(query, label, search.distance_count() + refined_count);
  };
  run_queries(request, try_probe_search,
              [&](SearchContext& context, const Query& query, const ExactSearch::Result& result) {
                const int32_t label = context.compute_majority_vote(index, result.neighbors,
                                                                    get_probability_row(query));
                write_result(query, label, result.distance_count);
              });
}

std::vector<int32_t> exclude_duplicated(const IVFIndex& index,
                                        std::span<const int32_t> sample_ids) {
  const std::vector<int32_t> entries = find_entries(index, sample_ids);
  const MatrixView& samples = index.samples;
  std::vector<int32_t> unique_ids;
  for (const int32_t entry : entries) {
    const int32_t id = index.sample_ids[entry], cluster = index.lists.find_list(entry);
    const std::span members(&index.sample_ids[index.lists.first_entry(cluster)],
                            index.lists.list_size(cluster));
    const auto is_duplicate = [&](int32_t other) {
      return other != id && !std::memcmp(samples.row(id), samples.row(other), samples.row_bytes());
    };
    if (std::ranges::none_of(members, is_duplicate)) unique_ids.push_back(id);
  }
  return unique_ids;
}

void classify_leave_one_out(const IVFIndex& index, std::span<const int32_t> sample_ids, int k,
                            const SearchParameters& parameters, int64_t* labels,
                            InterruptCheck check_interrupt) {
  Buffer<char> storage;
  const MatrixView queries = gather_rows(index.samples, sample_ids, storage);
  const std::vector<int32_t> entries = find_entries(index, sample_ids);
  classify({index, queries, k, parameters, check_interrupt, entries}, {labels, nullptr, nullptr});
}

std::vector<CalibratedParameters> measure_required_parameters(const IVFIndex& index,
                                                              std::span<const int32_t> sample_ids,
                                                              int k,
                                                              InterruptCheck check_interrupt) {
  Buffer<char> storage;
  const MatrixView queries = gather_rows(index.samples, sample_ids, storage);
  constexpr SearchParameters kAllCoarseClusters = {{std::numeric_limits<float>::max(), 0, 1, 0}};
  constexpr CalibratedParameters kSkipped = {0, 0, 0, kNaN<float>};
  std::vector<CalibratedParameters> rows(sample_ids.size() * k, kSkipped);
  const auto measure = [&](SearchContext& context, const Query& query,
                           const ExactSearch::Result& result) {
    const std::span others = std::span(result.neighbors).subspan(1);
    const bool has_duplicate = result.neighbors.front().sample != sample_ids[query.row_index] ||
                               others.front().distance < 1e-30;
    if (has_duplicate) return;
    ProbeSearch& search = context.probe_search;
    search.scan_centroids(index, query.point, kAllCoarseClusters);
    const bool is_early_exit_wrong =
        search.nearest_label() != context.compute_majority_vote(index, others, nullptr);
    for (int i = 0; i < k; ++i) {
      CalibratedParameters& row = rows[query.row_index * k + i];
      row = search.compute_required_parameters(others[i], result.kth_estimate.value());
      row.early_exit_ratio = is_early_exit_wrong ? search.compute_other_class_ratio() : 0;
    }
  };
  run_queries(
      {index, queries, k + 1, std::nullopt, check_interrupt},
      [](SearchContext&, const Query&) { return false; }, measure);
  std::erase_if(rows, [](const auto& row) { return std::isnan(row.early_exit_ratio); });
  return rows;
}

}  // namespace fastbdr::knn
