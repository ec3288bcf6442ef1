// Which of the op libraries that setup.py builds can run on this CPU.
#include <pybind11/stl.h>

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "module/bindings.h"

namespace batchops {
namespace {

std::vector<std::string> supported_isas() {
#if defined(__aarch64__)
  return {"neon"};
#else
  std::vector<std::string> isas{"baseline"};
#if defined(__x86_64__)
  unsigned unused, features = 0;  // __builtin_cpu_supports knows F16C only from Clang 19
  __get_cpuid(1, &unused, &unused, &features, &unused);
  if (!((features & bit_F16C) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2"))) {
    return isas;
  }
  isas.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back("avx512");
  }
#endif
  return isas;
#endif
}

}  // namespace

void bind_isa(pybind11::module_& module) {
  module.def("supported_isas", &supported_isas,
             "The instruction sets this CPU runs, narrowest first.");
}

}  // namespace batchops
