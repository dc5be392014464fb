# The CUDA kernels. FASTBDR_CUDA, in the environment or as a CMake variable, is ON, OFF or AUTO
# (wherever nvcc is found); the tests also use EMULATE.
set(cuda_sources csrc/cuda/backend.cu csrc/cuda/binary_cross_entropy.cu
    csrc/cuda/cross_entropy_backward.cu csrc/cuda/cross_entropy_forward.cu csrc/cuda/positions.cu
    csrc/cuda/sample_table.cu csrc/cuda/threshold.cu)

if(NOT DEFINED FASTBDR_CUDA)
  set(FASTBDR_CUDA "$ENV{FASTBDR_CUDA}")
endif()
string(TOUPPER "${FASTBDR_CUDA}" FASTBDR_CUDA)

if(FASTBDR_CUDA STREQUAL "EMULATE")
  include(tests/cuda_shim/Emulator.cmake)
  return()
elseif(FASTBDR_CUDA MATCHES "^(AUTO)?$")
  # C++20 needs CUDA 12. This also looks in /usr/local/cuda, which is often not on the PATH.
  find_package(CUDAToolkit 12 QUIET)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    return()
  endif()
  # An nvcc that refuses this host compiler shouldn't cost the user the CPU kernels.
  file(WRITE ${CMAKE_BINARY_DIR}/probe.cu "#include <cub/block/block_scan.cuh>\n")
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -c probe.cu
                  WORKING_DIRECTORY ${CMAKE_BINARY_DIR} RESULT_VARIABLE probe_failed)
  if(probe_failed)
    message(WARNING "${CUDAToolkit_NVCC_EXECUTABLE} doesn't work, so there will be no CUDA kernels")
    return()
  endif()
elseif(FASTBDR_CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
else()
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES all-major)  # with PTX for the newest, which later GPUs compile
endif()
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
enable_language(CUDA)

add_library(kernels_cuda OBJECT ${cuda_sources})
set_target_properties(kernels_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_include_directories(kernels_cuda PRIVATE csrc)
# Under CMAKE_COMPILE_WARNING_AS_ERROR, a register spill fails the build.
target_compile_options(kernels_cuda PRIVATE -Xptxas=--warn-on-spills -Wno-deprecated-gpu-targets)

# The static runtime looks for the driver only on first use, so the module loads without one.
target_sources(_native PRIVATE $<TARGET_OBJECTS:kernels_cuda>)
target_link_libraries(_native PRIVATE CUDA::cudart_static)
target_compile_definitions(_native PRIVATE FASTBDR_WITH_CUDA)
