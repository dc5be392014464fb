// The index's batch operations. Results do not depend on the thread count or on the batching.
#pragma once

#include <optional>

#include "knn/probe_search.h"

namespace fastbdr::knn {

struct SearchRequest {
  const IVFIndex& index;
  MatrixView queries;
  int k;                                       // in [1, number of samples]
  std::optional<SearchParameters> parameters;  // empty for an exact search
  InterruptCheck check_interrupt;
  std::span<const int32_t> excluded_entries = {};  // if given, one that each probe search skips
};

// Writes k distances and sample indices for each query, nearest first.
void find_neighbors(const SearchRequest& request, double* distances, int64_t* sample_ids);

// Each pointer may be null. A tied vote goes to the lowest label.
struct ClassifyOutputs {
  int64_t* labels;
  double* probabilities;  // [query][class], zeroed by the caller
  int64_t* distance_counts;
};
void classify(const SearchRequest& request, const ClassifyOutputs& outputs);

// The calibration uses samples of the index as queries.

// Returns the samples that have no identical row in their cluster.
std::vector<int32_t> exclude_duplicated(const IVFIndex& index, std::span<const int32_t> sample_ids);

// Writes the label that the other samples predict for each given sample.
void classify_leave_one_out(const IVFIndex& index, std::span<const int32_t> sample_ids, int k,
                            const SearchParameters& parameters, int64_t* labels,
                            InterruptCheck check_interrupt);

// For each of a given sample's k nearest other samples,
// returns the minimum parameters that find it. A sample with a duplicate is skipped, because it is
// easier than a real query.
std::vector<CalibratedParameters> measure_required_parameters(const IVFIndex& index,
                                                              std::span<const int32_t> sample_ids,
                                                              int k,
                                                              InterruptCheck check_interrupt);

}  // namespace fastbdr::knn
