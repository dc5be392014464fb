#include "cpu/buffer_pool.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <new>

namespace fastbdr {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;
constexpr size_t kMaxCachedBytes = 32 << 20;  // for each slot
constexpr unsigned kSlotCount = 4;            // the large outputs of a forward and a backward pass

std::atomic<PooledBuffer*> slots[kSlotCount];
std::atomic<unsigned> eviction_count;

std::align_val_t get_alignment(size_t capacity) {
  return std::align_val_t{capacity >= kHugePageBytes ? kHugePageBytes : 64};
}

PooledBuffer* allocate_buffer(size_t capacity) {
  void* data = operator new(capacity, get_alignment(capacity));
#ifdef MADV_HUGEPAGE
  if (capacity >= kHugePageBytes) madvise(data, capacity & -kHugePageBytes, MADV_HUGEPAGE);
#endif
  return new PooledBuffer{data, capacity};
}

void free_buffer(PooledBuffer* buffer) {
  if (!buffer) return;
  operator delete(buffer->data, get_alignment(buffer->capacity));
  delete buffer;
}

}  // namespace

PooledBuffer* acquire_buffer(size_t byte_count) {
  for (std::atomic<PooledBuffer*>& slot : slots) {
    PooledBuffer* buffer = slot.exchange(nullptr);
    if (!buffer) continue;
    if (byte_count <= buffer->capacity && buffer->capacity <= byte_count + byte_count / 4)
      return buffer;
    free_buffer(slot.exchange(buffer));  // Frees what another thread has put there meanwhile.
  }
  return allocate_buffer(byte_count);
}

void release_buffer(PooledBuffer* buffer) {
  if (buffer->capacity > kMaxCachedBytes) return free_buffer(buffer);
  for (std::atomic<PooledBuffer*>& slot : slots) {
    PooledBuffer* expected = nullptr;
    if (slot.compare_exchange_strong(expected, buffer)) return;
  }
  free_buffer(slots[eviction_count++ % kSlotCount].exchange(buffer));
}

}  // namespace fastbdr
