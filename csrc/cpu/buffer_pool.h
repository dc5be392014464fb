// A small cache of freed host buffers. malloc often returns a large buffer to the system when it is
// freed, and the page faults of the next one then take longer than the kernel that fills it.
#pragma once

#include <cstddef>

namespace fastbdr {

// malloc reuses smaller buffers reliably.
inline constexpr size_t kMinPooledBytes = 256 << 10;

struct PooledBuffer {
  void* data;  // aligned to a cache line
  size_t capacity;
};

// Both are thread-safe and lock-free, so they also work in a forked child.
PooledBuffer* acquire_buffer(size_t byte_count);
void release_buffer(PooledBuffer* buffer);

}  // namespace fastbdr
