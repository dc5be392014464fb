#pragma once

#include "scheduler.h"

namespace cooperative_groups {

struct grid_group {
  void sync() const { shim::sync_grid(); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups
