// Refinement: re-ranks candidates by their exact distances.
#pragma once

#include <algorithm>
#include <tuple>

#include "knn/ivf_index.h"

namespace fastbdr::knn {

struct Query {
  const MatrixView* rows;
  int64_t row_index;
  const float* point;
  float norm;                  // infinite if the row is too far from the data to project
  int64_t distance_count = 0;  // computed by a probe search that fell back to the exact search
};

// A sample that may be among the k nearest. All distances are squared.
struct Candidate {
  float estimate;  // the distance according to the codes
  int32_t cluster;
  int32_t entry;
  int32_t sample = 0;  // refinement sets this and `distance`
  double distance = 0;

  // Ties go to the lower sample index.
  bool operator<(const Candidate& other) const {
    return std::tie(distance, sample) < std::tie(other.distance, other.sample);
  }
};

// Computes float64 distances from one query to the original samples.
class ExactDistanceComputer {
 public:
  ExactDistanceComputer(const IVFIndex& index, const Query& query, Buffer<double>& scratch)
      : index_(index), query_(ensure_size(scratch, index.samples.dimensions)) {
    is_zero_query_ = !(index.projection.load_row(*query.rows, query.row_index, query_) > 0);
  }

  // For each candidate in turn: if `predicate` holds, sets its distance and calls `callback`.
  void refine_if(std::span<Candidate> candidates, auto predicate, auto callback) const {
    for (Candidate& candidate : candidates) candidate.sample = index_.sample_ids[candidate.entry];
    for (size_t i = 0; i < candidates.size(); ++i) {
      const auto get_row_ahead = [&](size_t offset) {
        return index_.samples.row(candidates[std::min(i + offset, candidates.size() - 1)].sample);
      };
      if (!predicate(candidates[i])) continue;
      // Prefetches the first cache line of a later row, and all of the next row.
      __builtin_prefetch(get_row_ahead(6));
      candidates[i].distance = compute_distance(candidates[i].sample, get_row_ahead(1));
      callback(candidates[i]);
    }
  }

  // Sets every candidate's distance, and sorts the nearest `count` to the front.
  void rerank(std::span<Candidate> candidates, size_t count) const {
    refine_if(candidates, [](const Candidate&) { return true; }, [](const Candidate&) {});
    if (candidates.size() <= 32) return std::sort(candidates.begin(), candidates.end());
    std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end());
  }

 private:
  double compute_distance(int32_t sample, const char* next_row) const {
    const MatrixView& rows = index_.samples;
    const double factor = index_.projection.is_cosine() ? index_.inverse_norms[sample] : 1;
    if (factor == 0 || is_zero_query_) return 2;  // a zero vector is orthogonal to every vector
    const double squared_distance = compute_squared_distance_(query_, rows.row(sample), rows.dtype,
                                                              rows.dimensions, factor, next_row);
    // NaN would break the strict weak ordering that std::sort relies on to stay in bounds.
    return min(squared_distance, kInfinity<double>);
  }

  decltype(Kernels::compute_squared_distance) compute_squared_distance_ =
      get_kernels().compute_squared_distance;
  const IVFIndex& index_;
  double* query_;
  bool is_zero_query_;
};

// The k-th smallest of the values pushed so far; infinite until there are k.
class KthSmallest {
 public:
  void reset(int k) { values_.assign(k, kInfinity<float>); }
  float value() const { return values_.front(); }

  void push(float x) {
    if (values_.size() <= kBlockSize) {
      // Branchless insertion into an array in descending order.
      const size_t last = values_.size() - 1;
      for (size_t i = 0; i < last; ++i) values_[i] = max(min(values_[i], x), values_[i + 1]);
      values_[last] = min(values_[last], x);
    } else if (x < value()) {
      std::ranges::pop_heap(values_);
      values_.back() = x;
      std::ranges::push_heap(values_);
    }
  }

 private:
  std::vector<float> values_;
};

}  // namespace fastbdr::knn
