# Compiles the GPU kernels for one architecture:
#   cmake -S packs -B build/packs/sm_90 -DARCHITECTURE=sm_90 && cmake --build build/packs/sm_90
# The build folder then holds opsmith_packs/sm_90, and is a Python project that ships it.

cmake_minimum_required(VERSION 3.24)
include(../cmake/Version.cmake)
project(opsmith_pack VERSION ${version} LANGUAGES NONE)
include(../cmake/GpuPack.cmake)

set(ARCHITECTURE "" CACHE STRING "Such as sm_80, sm_90 or gfx1011")

# CMake's own CUDA and HIP languages would want a runtime to link with. Without contraction, a
# multiply-add is fused only where a kernel asks for it, as on the CPU.
if(ARCHITECTURE MATCHES "^sm_[0-9]+$")
  find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin REQUIRED)
  set(extension cubin)
  # Hopper's warpgroup instructions are only in the target that no later GPU can run.
  string(REGEX REPLACE "^sm_90$" "sm_90a" target ${ARCHITECTURE})
  set(compile ${NVCC} -arch=${target} -cubin -fmad=false --expt-relaxed-constexpr)
elseif(ARCHITECTURE MATCHES "^gfx[0-9a-f][0-9a-f][0-9a-f]$")
  message(FATAL_ERROR "The kernels need waves of 32 lanes, and those of ${ARCHITECTURE} have 64")
elseif(ARCHITECTURE MATCHES "^gfx[0-9a-f]+$")
  # AMD's own release comes first in both searches, since only its compiler reads its headers.
  find_program(HIP_CLANG NAMES amdclang++ clang++-15 PATHS /opt/rocm/bin REQUIRED)
  find_path(ROCM include/hip/hip_runtime.h HINTS /opt/rocm PATHS /usr REQUIRED)
  file(GLOB bitcode_folders ${ROCM}/lib/*/amdgcn/bitcode ${ROCM}/amdgcn/bitcode)
  find_path(ROCM_BITCODE hip.bc PATHS ${bitcode_folders} REQUIRED)
  set(extension hsaco)
  # Version 4 of the code object is the one that every HIP runtime from 5.0 on loads.
  set(compile ${HIP_CLANG} -x hip --offload-arch=${ARCHITECTURE} -mcode-object-version=4
    --rocm-path=${ROCM} --rocm-device-lib-path=${ROCM_BITCODE} --cuda-device-only
    --no-gpu-bundle-output -mno-wavefrontsize64 -ffp-contract=off -Wall -Wextra -c)
else()
  message(FATAL_ERROR "ARCHITECTURE must be like sm_90 or gfx1011, got '${ARCHITECTURE}'")
endif()

set(folder ${PROJECT_BINARY_DIR}/opsmith_packs/${ARCHITECTURE})
file(MAKE_DIRECTORY ${folder})
opsmith_families_for(families ${ARCHITECTURE})
foreach(family IN LISTS families)
  set(source ${gpu_sources}/${family}/kernels.cu)
  add_custom_command(OUTPUT ${folder}/${family}.${extension} DEPENDS ${source} DEPFILE ${family}.d
    COMMAND ${compile} -std=c++20 -O3 -I${gpu_sources}/.. -I${gpu_sources}/../../include
      -MD -MF ${family}.d ${source} -o ${folder}/${family}.${extension}
    VERBATIM)
  list(APPEND code_objects ${folder}/${family}.${extension})
endforeach()
opsmith_index_pack(pack ${folder} ${ARCHITECTURE} ${extension} ${code_objects})

configure_file(pyproject.toml.in pyproject.toml @ONLY)
configure_file(../LICENSE LICENSE COPYONLY)
install(DIRECTORY ${PROJECT_BINARY_DIR}/opsmith_packs DESTINATION . COMPONENT pack)
