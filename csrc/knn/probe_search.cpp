#include "knn/probe_search.h"

#include <cmath>
#include <numeric>

namespace fastbdr::knn {
namespace {

constexpr float kFloatMax = std::numeric_limits<float>::max();
constexpr float kMaxOtherClassRatio = 100;
// Clusters are probed in batches, in order of priority, and each batch lowers T for the next.
// The scans of one batch are independent, so the processor overlaps them.
constexpr int kFirstProbeBatchSize = 4;
constexpr int kMaxProbeBatchSize = 16;  // keeps the estimates in the cache

}  // namespace

void ProbeSearch::scan_centroids(const IVFIndex& index, const float* point,
                                 const SearchParameters& parameters) {
  parameters_ = parameters;
  index_ = &index;
  point_ = point;
  excluded_entry_ = -1;
  distance_count_ = 0;
  ensure_size(query_codes_, index.projection.stride());
  ensure_size(distances_, index.cluster_count() + kBlockSize);
  ensure_size(selected_clusters_, index.cluster_count() + 2 * kBlockSize);
  if (index.coarse_cluster_count() > 1) {
    scan_coarse_clusters();
  } else {
    kernels_.scan_list(index.coarse_lists[0], point, query_codes_.data(), distances_.data());
    cluster_count_ = index.cluster_count();
    ids_ = nullptr;
    labels_ = index.cluster_labels.data();
    rms_radii_ = index.cluster_radii.rms.data();
    max_radii_ = index.cluster_radii.max.data();
  }
  distance_count_ += cluster_count_;
  nearest_ = kernels_.find_min(distances_.data(), cluster_count_);
}

void ProbeSearch::scan_coarse_clusters() {
  const IVFIndex& index = *index_;
  const int coarse_count = index.coarse_cluster_count();
  float* distances = ensure_size(coarse_distances_, coarse_count + kBlockSize);
  kernels_.scan_list(index.root[0], point_, query_codes_.data(), distances);
  distance_count_ += coarse_count;
  const ProbeCriteria criteria = {
      .probe_bound = std::sqrt(kernels_.find_min(distances, coarse_count).distance) * 1.00001f,
      .radius_factor = max(parameters_.coarse_probe_radius_factor, 0.0f),
      .max_distance = kFloatMax,
      .min_checked_radius = uses_radius_check() ? 0 : kFloatMax};
  const int probe_count = kernels_.select_probes(distances, index.coarse_radii.rms.data(),
                                                 index.coarse_radii.max.data(), coarse_count,
                                                 criteria, selected_clusters_.data());

  const int capacity = index.cluster_count() + kBlockSize;
  ids_ = ensure_size(gathered_ids_, capacity);
  labels_ = ensure_size(gathered_labels_, capacity);
  rms_radii_ = ensure_size(gathered_rms_radii_, capacity);
  max_radii_ = ensure_size(gathered_max_radii_, capacity);
  int count = 0;
  for (const int32_t coarse : std::span(selected_clusters_.data(), probe_count)) {
    const ListView list = index.coarse_lists[coarse];
    const int32_t first = index.coarse_lists.first_entry(coarse);
    kernels_.scan_list(list, point_, query_codes_.data(), &distances_[count]);
    std::iota(&gathered_ids_[count], &gathered_ids_[count + list.size], first);
    std::copy_n(&index.cluster_labels[first], list.size, &gathered_labels_[count]);
    std::copy_n(&index.cluster_radii.rms[first], list.size, &gathered_rms_radii_[count]);
    std::copy_n(&index.cluster_radii.max[first], list.size, &gathered_max_radii_[count]);
    count += list.size;
  }
  std::fill_n(&distances_[count], kBlockSize, kInfinity<float>);
  cluster_count_ = count;
}

float ProbeSearch::get_min_checked_radius() const {
  if (!uses_radius_check()) return kFloatMax;
  return parameters_.radius_check_ratio *
         min(rms_radii_[nearest_.index], std::sqrt(nearest_.distance));
}

bool ProbeSearch::is_out_of_distribution(float quantization_error) const {
  return std::sqrt(nearest_.distance) > 1.5f * max_radii_[nearest_.index] ||
         2 * quantization_error > rms_radii_[nearest_.index];
}

bool ProbeSearch::can_exit_early() {
  if (!(compute_other_class_ratio() > parameters_.early_exit_ratio)) return false;
  if (!uses_radius_check()) return true;
  int32_t* enclosing = selected_clusters_.data();
  const ProbeCriteria radius_check_only = {0, 0, 0, get_min_checked_radius()};
  const int count = kernels_.select_probes(distances_.data(), rms_radii_, max_radii_,
                                           cluster_count_, radius_check_only, enclosing);
  return std::all_of(enclosing, enclosing + count,
                     [&](int32_t position) { return labels_[position] == nearest_label(); });
}

float ProbeSearch::compute_other_class_ratio() const {
  if (nearest_label() == kMixedLabel) return -kInfinity<float>;
  const float other_class_distance =
      kernels_.find_other_class_min(distances_.data(), labels_, cluster_count_, nearest_label());
  const float nearest_distance = max(nearest_.distance, get_estimate_floor());
  return min(std::sqrt(other_class_distance / nearest_distance), kMaxOtherClassRatio);
}

// Below this squared distance, estimates are mostly quantization noise, and ratios are meaningless.
float ProbeSearch::get_estimate_floor() const {
  const float floor = 0.05f * rms_radii_[nearest_.index];
  return floor * floor + 1e-30f;
}

float ProbeSearch::get_candidate_threshold(float kth_estimate) const {
  return min(max(kth_estimate, estimate_floor_) * squared_rerank_ratio_, kFloatMax);
}

float ProbeSearch::get_accept_threshold() const {
  const float kth_estimate = kth_estimate_.value();
  return kth_estimate > estimate_floor_ ? kth_estimate / squared_rerank_ratio_ : 0;
}

void ProbeSearch::scan_clusters(std::span<const int32_t> positions) {
  float* estimates = estimates_.data();
  int estimate_count = 0;
  for (const int32_t position : positions) {
    const int32_t cluster = get_cluster_id(position);
    const ListView list = index_->lists[cluster];
    kernels_.scan_list(list, point_, query_codes_.data(), estimates + estimate_count);
    distance_count_ += list.size;
    distances_[position] = kInfinity<float>;  // marks the cluster as probed
    const int32_t first_entry = index_->lists.first_entry(cluster);
    if (const uint32_t offset = excluded_entry_ - first_entry; offset < uint32_t(list.size)) {
      estimates[estimate_count + offset] = kInfinity<float>;
    }
    const BlockSource source = {cluster, first_entry - estimate_count};
    // A constant count avoids a mispredicted branch; the next list overwrites the excess.
    std::fill_n(&block_sources_[estimate_count / kBlockSize], max_blocks_per_list_, source);
    estimate_count += round_up(list.size, kBlockSize);
  }

  float kth_estimate = kth_estimate_.value();
  if (kth_estimate == kInfinity<float>) {
    kth_estimate = kernels_.bound_kth_smallest(estimates, estimate_count, k_);
  }
  const int selected_count = kernels_.select_at_most(
      estimates, estimate_count, get_candidate_threshold(kth_estimate), selected_estimates_.data());
  Candidate* next = ensure_size(candidates_, candidate_count_ + selected_count) + candidate_count_;
  for (const uint32_t i : std::span(selected_estimates_.data(), selected_count)) {
    const BlockSource source = block_sources_[i / kBlockSize];
    *next++ = {estimates[i], source.cluster, source.entry_offset + int32_t(i)};
    kth_estimate_.push(estimates[i]);
  }
  candidate_count_ += selected_count;
}

ProbeSearch::Status ProbeSearch::collect_candidates(int k, Mode mode) {
  max_blocks_per_list_ = ceil_div(index_->lists.max_list_size(), kBlockSize);
  const size_t block_count = size_t{kMaxProbeBatchSize} * max_blocks_per_list_;
  ensure_size(block_sources_, block_count);
  ensure_size(estimates_, block_count * kBlockSize);
  ensure_size(selected_estimates_, (block_count + 1) * kBlockSize);
  k_ = k;
  kth_estimate_.reset(k);
  candidate_count_ = 0;
  estimate_floor_ = get_estimate_floor();
  const float rerank_ratio = max(parameters_.rerank_ratio, 1.0f);
  squared_rerank_ratio_ = rerank_ratio * rerank_ratio;

  // Probe the nearest clusters until there are k candidates, which makes T finite.
  const int32_t label = nearest_label();
  bool is_unanimous = mode == Mode::kVote && label != kMixedLabel;
  for (scan_clusters({&nearest_.index, 1}); candidate_count_ < size_t(k);) {
    const ArgMin next = kernels_.find_min(distances_.data(), cluster_count_);
    if (next.distance == kInfinity<float>) return Status::kFailed;
    is_unanimous &= labels_[next.index] == label;
    scan_clusters({&next.index, 1});
  }

  // Select the other clusters that may hold a neighbor. A lower priority is probed earlier.
  const float min_distance = std::sqrt(nearest_.distance);
  const auto get_probe_bound = [&] {
    return (std::sqrt(kth_estimate_.value()) + min_distance) / 2;
  };
  int32_t* selected = selected_clusters_.data();
  const ProbeCriteria criteria = {.probe_bound = get_probe_bound(),
                                  .radius_factor = parameters_.probe_radius_factor,
                                  .max_distance = std::sqrt(get_candidate_threshold()),
                                  .min_checked_radius = get_min_checked_radius()};
  const int selected_count = kernels_.select_probes(distances_.data(), rms_radii_, max_radii_,
                                                    cluster_count_, criteria, selected);
  float* priorities = ensure_size(probe_priorities_, selected_count + kBlockSize);
  for (int i = 0; i < selected_count; ++i) {
    is_unanimous &= labels_[selected[i]] == label;
    priorities[i] =
        std::sqrt(distances_[selected[i]]) - criteria.radius_factor * rms_radii_[selected[i]];
  }
  if (is_unanimous) return Status::kUnanimous;
  if (uses_radius_check()) {
    // The probe bound never falls below min_distance / 2, so that priority guarantees a probe.
    for (int i = 0; i < selected_count; ++i) {
      const float radius = max_radii_[selected[i]], ball_radius = kRadiusTolerance * radius;
      const bool encloses_query = (radius >= criteria.min_checked_radius) &
                                  (distances_[selected[i]] <= ball_radius * ball_radius);
      priorities[i] = min(priorities[i], encloses_query ? min_distance / 2 : kFloatMax);
    }
  }
  // Probing nearly every cluster for an initial bound would double the time of the exact search.
  // With a projection it is still faster, since each sample that it prunes saves an exact distance.
  const bool stops_after_first_batch = mode == Mode::kInitialBound &&
                                       selected_count > index_->cluster_count() / 4 * 3 &&
                                       !index_->projection.has_components();

  std::fill_n(priorities + selected_count, kBlockSize, kInfinity<float>);
  int32_t* batch = ensure_size(probe_batch_, selected_count + 2 * kBlockSize);
  for (const int batch_size : {kFirstProbeBatchSize, 3 * kFirstProbeBatchSize, selected_count}) {
    const bool is_last_batch = selected_count <= 3 * batch_size / 2;
    const float batch_bound =
        is_last_batch ? kFloatMax
                      : kernels_.bound_kth_smallest(priorities, selected_count, batch_size);
    const float threshold = min(min(batch_bound, kFloatMax), get_probe_bound());
    const int count = kernels_.select_at_most(priorities, selected_count, threshold, batch);
    for (int32_t& member : std::span(batch, count)) {
      priorities[member] = kInfinity<float>;
      member = selected[member];
    }
    for (int first = 0; first < count; first += kMaxProbeBatchSize) {
      scan_clusters({batch + first, size_t(std::min(count - first, kMaxProbeBatchSize))});
    }
    if (stops_after_first_batch || threshold >= get_probe_bound()) break;
  }

  // Drop the candidates above the final threshold.
  const float threshold = get_candidate_threshold();
  size_t kept_count = 0;
  for (const Candidate candidate : candidates()) {
    candidates_[kept_count] = candidate;
    kept_count += candidate.estimate <= threshold;
  }
  candidate_count_ = kept_count;
  return kept_count < size_t(k) ? Status::kFailed : Status::kHasCandidates;
}

CalibratedParameters ProbeSearch::compute_required_parameters(const Candidate& candidate,
                                                              float kth_estimate) const {
  constexpr float kMinRadiusFactor = -10;
  const int32_t cluster = candidate.cluster;
  CalibratedParameters required = {
      .coarse_probe_radius_factor = 0,
      .probe_radius_factor = kMinRadiusFactor,
      .rerank_ratio = std::sqrt(candidate.estimate / max(kth_estimate, get_estimate_floor())),
      .early_exit_ratio = 1};
  if (const int coarse_count = index_->coarse_cluster_count(); coarse_count > 1) {
    const int32_t coarse = index_->coarse_lists.find_list(cluster);
    const float min_distance = kernels_.find_min(coarse_distances_.data(), coarse_count).distance;
    required.coarse_probe_radius_factor =
        (std::sqrt(coarse_distances_[coarse]) - std::sqrt(min_distance)) /
        index_->coarse_radii.rms[coarse];
  }
  if (cluster != nearest_.index) {
    const float probe_bound = (std::sqrt(kth_estimate) + std::sqrt(nearest_.distance)) / 2;
    required.probe_radius_factor =
        max((std::sqrt(distances_[cluster]) - probe_bound) / rms_radii_[cluster], kMinRadiusFactor);
  }
  return required;
}

}  // namespace fastbdr::knn
