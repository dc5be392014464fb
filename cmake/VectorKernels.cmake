# The instruction sets, from the oldest up: where two objects define the same inline function, the
# linker keeps the first, and that one has to run on every processor. csrc/cpu/isa.h has the same
# list.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(instruction_sets baseline avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                   -mprefer-vector-width=512)
  set(integer_instruction_sets avx512vnni)
  set(avx512vnni_flags ${avx512_flags} -mavx512vnni)
else()
  set(instruction_sets baseline)
endif()

foreach(isa IN LISTS instruction_sets integer_instruction_sets)
  add_library(kernels_${isa} OBJECT)
  target_link_libraries(kernels_${isa} PRIVATE settings)
  target_compile_definitions(kernels_${isa} PRIVATE FASTBDR_TARGET=${isa})
  target_compile_options(kernels_${isa} PRIVATE ${${isa}_flags})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endforeach()

# Compiles each source once per instruction set, with FASTBDR_TARGET naming its namespace.
function(add_vector_kernels)
  foreach(isa IN LISTS instruction_sets)
    target_sources(kernels_${isa} PRIVATE ${ARGN})
  endforeach()
endfunction()

# The same, and also for the instruction sets that add nothing but integer dot products.
function(add_integer_kernels)
  list(APPEND instruction_sets ${integer_instruction_sets})
  add_vector_kernels(${ARGN})
endfunction()
