// An x86 processor needs about a hundred cycles for each subnormal result, and the softmax of a
// confident model has many.
#pragma once

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace fastbdr::FASTBDR_TARGET {

// Enables flush-to-zero on this thread for the current scope.
class [[maybe_unused]] FlushSubnormals {
#ifdef __SSE__
 public:
  FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _MM_SET_FLUSH_ZERO_MODE(previous_mode_); }

 private:
  const unsigned previous_mode_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

}  // namespace fastbdr::FASTBDR_TARGET
