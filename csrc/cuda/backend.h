#pragma once

#include <string>
#include <vector>

#include "common/backend.h"

namespace fastbdr::cuda {

// Runs on the current device. No operation synchronizes, and each can be captured in a CUDA graph.
extern const Backend backend;

// The compiled architectures, such as "sm_90".
std::vector<std::string> get_architectures();

// Why the kernels cannot run on the current device, such as an old driver; empty if they can.
std::string get_unavailable_reason();

}  // namespace fastbdr::cuda
