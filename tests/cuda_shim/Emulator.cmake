# Compiles the CUDA sources as C++ against the headers in this directory, and the whole module under
# AddressSanitizer and UBSan.
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -Wno-unknown-pragmas)
target_sources(_native PRIVATE ${cuda_sources} ${CMAKE_CURRENT_LIST_DIR}/scheduler.cpp)
target_include_directories(_native PRIVATE ${CMAKE_CURRENT_LIST_DIR})
target_compile_definitions(_native PRIVATE FASTBDR_WITH_CUDA FASTBDR_WITH_EMULATOR)

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(settings INTERFACE ${sanitizers} -O1 -g1)
target_link_options(settings INTERFACE ${sanitizers})
