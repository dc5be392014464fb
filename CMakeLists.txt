cmake_minimum_required(VERSION 3.25.2)
project(fastbdr LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX REPLACE "version = \"(.*)\"" "\\1" version "${version_line}")

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_include_directories(settings SYSTEM INTERFACE third_party)
target_compile_options(settings INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow -fno-math-errno -ffp-contract=fast>)
target_link_libraries(settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

# NO_EXTRAS: link-time optimisation would move code between instruction sets.
pybind11_add_module(_native NO_EXTRAS
  csrc/bindings/array.cpp
  csrc/bindings/binary_cross_entropy.cpp
  csrc/bindings/knn.cpp
  csrc/bindings/cross_entropy.cpp
  csrc/bindings/logits.cpp
  csrc/bindings/module.cpp
  csrc/bindings/positions.cpp
  csrc/bindings/sample_table.cpp
  csrc/bindings/threshold.cpp
  csrc/bindings/permutation.cpp
  csrc/common/range_error.cpp
  csrc/cpu/buffer_pool.cpp
  csrc/cpu/isa.cpp
  csrc/cpu/threads.cpp)
foreach(part clustering exact_search inverted_lists ivf_index probe_search projection search
             sq8_codes)
  target_sources(_native PRIVATE csrc/knn/${part}.cpp)
endforeach()
target_link_libraries(_native PRIVATE settings)
target_compile_definitions(_native PRIVATE FASTBDR_VERSION="${version}")

include(cmake/VectorKernels.cmake)
add_vector_kernels(csrc/cpu/backend.cpp csrc/cpu/binary_cross_entropy.cpp
                   csrc/cpu/cross_entropy_backward.cpp csrc/cpu/cross_entropy_forward.cpp
                   csrc/cpu/threshold.cpp csrc/cpu/permutation.cpp csrc/cpu/positions.cpp)
add_integer_kernels(csrc/knn/kernels.cpp)

include(cmake/Cuda.cmake)

install(TARGETS _native DESTINATION fastbdr)
install(DIRECTORY third_party/letter-recognition DESTINATION fastbdr/data)
