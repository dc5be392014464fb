// The host functions that launch the CUDA kernels.
#pragma once

#include "common/backend.h"

namespace fastbdr::cuda {

void filter(const ThresholdParams& params, const LaunchContext& context);
void analyze(const ThresholdParams& params, const AnalysisBuffers& buffers,
             const LaunchContext& context);
// Runs the passes after the first, whose `partial_count` partial results are in the workspace.
void finish_analysis(const ThresholdParams& params, const AnalysisBuffers& buffers,
                     const TargetCheckParams& target_check, int partial_count,
                     const LaunchContext& context);

void analyze_logits(const CrossEntropyParams& loss, const ThresholdParams& threshold,
                    const AnalysisBuffers& buffers, const LaunchContext& context);
void cross_entropy_forward(const CrossEntropyParams& params, const LaunchContext& context);
void cross_entropy_backward(const CrossEntropyBackwardParams& params, const LaunchContext& context);
void binary_cross_entropy(const BinaryCrossEntropyParams& params, const LaunchContext& context);
void update_sample_table(const SampleTableParams& params, const LaunchContext& context);
void mask_invalid_targets(const TargetCheckParams& params, const LaunchContext& context);
void record_positions(const PositionParams& params, const LaunchContext& context);

}  // namespace fastbdr::cuda
