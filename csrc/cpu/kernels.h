// The kernels of one instruction set.
#pragma once

#include "common/backend.h"

namespace fastbdr::FASTBDR_TARGET {

void filter_losses(const ThresholdParams& params);
void analyze_losses(const ThresholdParams& params, const AnalysisBuffers& buffers);
void compute_cross_entropy(const CrossEntropyParams& params);
void compute_cross_entropy_gradient(const CrossEntropyBackwardParams& params);
void compute_binary_cross_entropy(const BinaryCrossEntropyParams& params);
void record_positions(const PositionParams& params, const LaunchContext& context);

}  // namespace fastbdr::FASTBDR_TARGET
