// Run-time dispatch on the instruction set.
//
// A source given to CMake's add_vector_kernels is compiled once per instruction set, and puts its
// code in `namespace fastbdr::FASTBDR_TARGET`. Its header declares the entry points with
// FASTBDR_PER_ISA, and callers get the active one with FASTBDR_SELECT. The _INTEGER forms, for
// add_integer_kernels, have one more level, which only adds integer dot products.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace fastbdr {

// The names of the instruction sets that this processor supports, oldest first.
std::vector<std::string> get_available_isas();

// The index in that list of the active one: the newest, unless FASTBDR_ISA names another.
int get_active_isa();

template <class T, class... Rest>
T* select_for_isa(T* oldest, Rest*... remainder) {
  T* const choices[] = {oldest, remainder...};
  return choices[std::min<int>(get_active_isa(), sizeof...(remainder))];
}

}  // namespace fastbdr

// clang-format off
#ifdef __x86_64__
#define FASTBDR_PER_ISA(...) \
  namespace baseline { __VA_ARGS__ } namespace avx2 { __VA_ARGS__ } namespace avx512 { __VA_ARGS__ }
#define FASTBDR_SELECT(name) (*select_for_isa(&baseline::name, &avx2::name, &avx512::name))
#define FASTBDR_PER_INTEGER_ISA(...) FASTBDR_PER_ISA(__VA_ARGS__) namespace avx512vnni { __VA_ARGS__ }
#define FASTBDR_SELECT_INTEGER(name) \
  (*select_for_isa(&baseline::name, &avx2::name, &avx512::name, &avx512vnni::name))
#else
#define FASTBDR_PER_ISA(...) namespace baseline { __VA_ARGS__ }
#define FASTBDR_SELECT(name) (*select_for_isa(&baseline::name))
#define FASTBDR_PER_INTEGER_ISA FASTBDR_PER_ISA
#define FASTBDR_SELECT_INTEGER FASTBDR_SELECT
#endif
// clang-format on
