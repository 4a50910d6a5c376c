cmake_minimum_required(VERSION 3.24)

include(cmake/Version.cmake)
project(opsmith VERSION ${version} LANGUAGES CXX)

option(OPSMITH_BUILD_TORCH "Build the PyTorch operators" OFF)
option(OPSMITH_BUILD_TESTS "Build the C++ tests and examples" OFF)
option(OPSMITH_WITH_JSON "Use nlohmann/json, which files of embeddings and programs need" ON)
option(OPSMITH_WERROR "Treat warnings as errors" OFF)
set(OPSMITH_LEVELS "" CACHE STRING "Build only these levels, such as avx2, beside scalar. Empty means all")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/Folders.cmake)
include(cmake/Isas.cmake)
include(cmake/GpuPack.cmake)
file(CONFIGURE OUTPUT generated/gpu_interface.h
  CONTENT "#pragma once\ninline constexpr const char* gpu_interface = \"@gpu_interface@\";\n")
if(OPSMITH_WITH_JSON)
  include(cmake/Json.cmake)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

# What all of the project's own code is compiled with. Without contraction, a multiply-add is
# fused only where a kernel asks for it.
add_library(opsmith_internal INTERFACE)
target_include_directories(opsmith_internal INTERFACE include src ${PROJECT_BINARY_DIR}/generated)
target_compile_definitions(opsmith_internal INTERFACE _FILE_OFFSET_BITS=64)
target_compile_options(opsmith_internal INTERFACE
  -ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wno-psabi -Wno-unknown-pragmas
  $<$<BOOL:${OPSMITH_WERROR}>:-Werror>)

file(GLOB_RECURSE baseline_sources CONFIGURE_DEPENDS
  src/base/*.cpp src/runtime/*.cpp src/formats/*.cpp src/ops/*.cpp src/graph/*.cpp
  src/language/*.cpp)
list(FILTER baseline_sources EXCLUDE REGEX "/store/format_unavailable.cpp$")
if(OPSMITH_WITH_JSON)
  list(FILTER baseline_sources EXCLUDE REGEX "/graph/file/unavailable.cpp$")
else()
  list(FILTER baseline_sources EXCLUDE REGEX "/graph/file/(graph_text|tensor_file).cpp$")
  list(TRANSFORM baseline_sources REPLACE "/store/format.cpp$" "/store/format_unavailable.cpp")
endif()
add_library(opsmith_baseline OBJECT ${baseline_sources})
target_link_libraries(opsmith_baseline PRIVATE opsmith_internal OpenMP::OpenMP_CXX)
target_include_directories(opsmith_baseline SYSTEM PRIVATE ${json_include_directory})
# Apart, so that only its callers link the OpenMP runtime.
opsmith_compile_by_folder(opsmith_baseline openmp_context.cpp)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS src/kernels/*.cpp)
# Reading a level's intrinsics takes a second, so its kernels are compiled as three units of about
# equal size. The FFT, which has flags of its own, stays apart.
foreach(source IN LISTS kernel_sources)
  if(source MATCHES "/kernels/(gemm|conv)/[^/]+$")
    set(unit gemm_and_conv)
  elseif(source MATCHES "/kernels/(embedding|serving)/[^/]+$")
    set(unit embedding_and_serving)
  else()
    set(unit others)
  endif()
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${unit})
endforeach()
add_library(opsmith STATIC $<TARGET_OBJECTS:opsmith_baseline>)
add_library(opsmith::opsmith ALIAS opsmith)
foreach(isa IN LISTS OPSMITH_ISAS)
  set(sources ${kernel_sources})
  if(OPSMITH_${isa}_FILES)
    list(TRANSFORM OPSMITH_${isa}_FILES REPLACE ".+" "src/kernels/\\0.cpp" OUTPUT_VARIABLE sources)
  endif()
  opsmith_add_isa_objects(opsmith_${isa} ${isa} ${sources})
  target_sources(opsmith PRIVATE $<TARGET_OBJECTS:opsmith_${isa}>)
endforeach()
target_compile_features(opsmith PUBLIC cxx_std_20)
target_include_directories(opsmith PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(opsmith PRIVATE OpenMP::OpenMP_CXX PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
add_subdirectory(bindings/blas)
include(cmake/Install.cmake)

if(OPSMITH_BUILD_TORCH)
  add_subdirectory(bindings/torch)
endif()
if(OPSMITH_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
