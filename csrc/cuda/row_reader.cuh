// Reads a row of logits in chunks of consecutive classes. Full memory bandwidth needs many wide
// requests in flight, and at most about 15 instructions for each 16-bit logit.
#pragma once

#include <numbers>
#include <type_traits>

#include "cuda/pack.cuh"
#include "cuda/thread_group.cuh"

namespace fastbdr::cuda {

// exp(x) for x ≤ 0, where the hardware approximation is inexact only for negligible terms. Unlike
// __expf it flushes subnormal results to 0, which takes two instructions rather than five.
inline __device__ float exp_nonpositive(float x) {
  float power = x * std::numbers::log2e_v<float>;
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
#else
  return exp2f(power);
#endif
}
inline __device__ double exp_nonpositive(double x) { return exp(x); }

inline constexpr int kChunkBytes = 16;

// The values of one vector load. Two 16-bit values share a register.
template <class T>
struct alignas(kChunkBytes) Chunk {
  static constexpr int kSize = kChunkBytes / sizeof(T);
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;

  Word words[kChunkBytes / sizeof(Word)];

  // Value i is `get_value(i)`.
  template <class GetValue>
  __device__ static Chunk make(GetValue get_value) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (sizeof(T) == 2) {
        const uint32_t bits = get_value(i).bits;
        chunk.words[i / 2] = i % 2 ? chunk.words[i / 2] | bits << 16 : bits;
      } else {
        chunk.words[i] = get_value(i);
      }
    }
    return chunk;
  }

  __device__ acc_type<T> operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return widen(T{static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)});
    } else {
      return words[i];
    }
  }
};

// With `kIsVectorized`, the classes are contiguous, a group of threads shares the row, and the
// chunks are aligned in memory, so the first may begin before class 0. Otherwise one thread gathers
// the whole row, which is coalesced if the rows are adjacent. A class outside the row reads as
// −inf.
template <class T, bool kIsVectorized>
class RowReader {
 public:
  using RowChunk = Chunk<std::conditional_t<kIsVectorized, T, acc_type<T>>>;
  static constexpr int kChunkSize = RowChunk::kSize;

  static ThreadGroup select_group(const LogitsBatch& batch) {
    return kIsVectorized ? ThreadGroup::select(batch.row_count, count_chunks(batch))
                         : ThreadGroup{};
  }

  static int count_blocks(const LogitsBatch& batch) {
    return select_group(batch).count_blocks(batch.row_count, count_chunks(batch));
  }

  // The group, with a size that the compiler knows where possible.
  __device__ static ThreadGroup specialize(ThreadGroup group) {
    return kIsVectorized ? group : ThreadGroup{};
  }

  __device__ RowReader(const LogitsBatch& batch, int64_t row)
      : logits_(batch.get_row<T>(row)),
        class_count_(static_cast<int>(batch.class_count)),
        class_stride_(kIsVectorized ? 1 : batch.layout.class_stride) {}

  __device__ const T* get_address() const { return logits_; }
  __device__ acc_type<T> load_logit(int c) const { return widen(logits_[c * class_stride_]); }
  __device__ bool has_class(int c) const { return unsigned(c) < unsigned(class_count_); }
  __device__ bool has_chunk(int first) const {
    return first >= 0 && first + kChunkSize <= class_count_;
  }

  // Calls `visit(first_class, chunk)` for this thread's chunks, in ascending order. They are
  // aligned in `aligned_row`. Unless `should_load`, every chunk is −inf.
  template <class Visit>
  __device__ void for_each_chunk(ThreadGroup group, const T* aligned_row, bool should_load,
                                 Visit visit) const {
    const int skew = kIsVectorized ? reinterpret_cast<uintptr_t>(aligned_row) % kChunkBytes : 0;
    const bool is_row_aligned =
        reinterpret_cast<uintptr_t>(logits_) % kChunkBytes == unsigned(skew);
    const int begin = group.get_rank() * kChunkSize - skew / int{sizeof(T)};
    // A gathered row is read in order. Multiplying by the stride would triple its instructions.
    const T* next_logit = logits_;
    const auto load = [&](int first) {
      if constexpr (kIsVectorized) {
        if (first >= class_count_) return RowChunk{};
        next_logit = logits_ + first;
        if (should_load && is_row_aligned && has_chunk(first))
          return *reinterpret_cast<const RowChunk*>(next_logit);
      }
      return gather_chunk(first, next_logit, should_load);
    };
    constexpr int kUnroll = 4;
    for_each_loaded<kUnroll>(begin, class_count_, group.size * kChunkSize, load, visit);
  }

 private:
  static int64_t count_chunks(const LogitsBatch& batch) {
    return ceil_div(batch.class_count, kChunkSize);
  }

  // Advances `next_logit`, which points to class `first`, past the chunk.
  __device__ RowChunk gather_chunk(int first, const T*& next_logit, bool should_load) const {
    return RowChunk::make([&](int i) {
      T logit = narrow<T>(-kInfinity<acc_type<T>>);
      if (should_load && has_class(first + i)) logit = *next_logit;
      next_logit += class_stride_;
      if constexpr (kIsVectorized) {
        return logit;
      } else {
        return widen(logit);
      }
    });
  }

  const T* const logits_;
  const int class_count_;
  const int64_t class_stride_;
};

// Calls `function` with the element type and `kIsVectorized`. Strided rows are gathered, as are
// those of at most `max_gathered_count` classes.
template <class Function>
void dispatch_reader(const LogitsBatch& batch, int max_gathered_count, Function function) {
  dispatch_float_type(batch.dtype, [&]<class T>(T type) {
    if (batch.layout.class_stride != 1 || batch.class_count <= max_gathered_count)
      return function(type, std::false_type{});
    function(type, std::true_type{});
  });
}

}  // namespace fastbdr::cuda
