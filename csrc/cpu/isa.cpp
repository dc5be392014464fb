#include "cpu/isa.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace fastbdr {
namespace {

int select_isa() {
  const std::vector<std::string> names = get_available_isas();
  const char* requested = std::getenv("FASTBDR_ISA");
  if (!requested || !*requested) return static_cast<int>(names.size()) - 1;

  const auto found = std::find(names.begin(), names.end(), requested);
  if (found != names.end()) return static_cast<int>(found - names.begin());
  std::string message =
      "FASTBDR_ISA is '" + std::string(requested) + "', but this processor supports only:";
  for (const std::string& name : names) message += " " + name;
  throw std::invalid_argument(message);
}

}  // namespace

std::vector<std::string> get_available_isas() {
#if defined(__x86_64__)
  std::vector<std::string> names = {"baseline"};
  // F16C and POPCNT are older than these, and every processor with these has them.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi") || !__builtin_cpu_supports("bmi2")) {
    return names;
  }
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
    if (__builtin_cpu_supports("avx512vnni")) names.push_back("avx512vnni");
  }
  return names;
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {"baseline"};
#endif
}

int get_active_isa() {
  static const int isa_index = select_isa();
  return isa_index;
}

}  // namespace fastbdr
