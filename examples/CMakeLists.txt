# The C++ examples, as a project that uses an installed opsmith.

cmake_minimum_required(VERSION 3.24)
project(opsmith_examples LANGUAGES CXX)

find_package(opsmith REQUIRED)

foreach(example train_embeddings train_raw_ids serve_embeddings planned_layers build_program
                run_program serve_recommender generate_tokens many_cores)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE opsmith::opsmith)
endforeach()

# This one is built only where HIP is installed.
find_path(HIP_INCLUDE hip/hip_runtime_api.h PATHS /opt/rocm/include)
find_library(HIP_RUNTIME amdhip64 PATHS /opt/rocm/lib)
if(HIP_INCLUDE AND HIP_RUNTIME)
  add_executable(gpu_lookup gpu_lookup.cpp)
  target_compile_definitions(gpu_lookup PRIVATE __HIP_PLATFORM_AMD__)
  target_include_directories(gpu_lookup SYSTEM PRIVATE ${HIP_INCLUDE})
  target_link_libraries(gpu_lookup PRIVATE opsmith::opsmith ${HIP_RUNTIME})
endif()
