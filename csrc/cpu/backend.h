#pragma once

#include "common/backend.h"
#include "cpu/isa.h"

namespace fastbdr {

FASTBDR_PER_ISA(extern const Backend backend;)

inline const Backend& get_cpu_backend() { return FASTBDR_SELECT(backend); }

}  // namespace fastbdr
