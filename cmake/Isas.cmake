# The instruction-set levels of this build, slowest first. Dispatch and tests follow this list.

set(OPSMITH_ISAS "")

macro(opsmith_define_isa name header vector)
  set(OPSMITH_${name}_HEADER ${header})
  set(OPSMITH_${name}_VECTOR ${vector})
  set(OPSMITH_${name}_FLAGS ${ARGN})
  set(OPSMITH_${name}_BASE ${name})
  list(APPEND OPSMITH_ISAS ${name})
endmacro()

# A level that adds instructions for matrix products. Other families use its base's kernels.
macro(opsmith_extend_isa name base header vector)
  opsmith_define_isa(${name} ${header} ${vector} ${OPSMITH_${base}_FLAGS} ${ARGN})
  set(OPSMITH_${name}_BASE ${base})
endmacro()

opsmith_define_isa(scalar portable.h Portable<1>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT OPSMITH_SCALAR_ONLY)
  opsmith_define_isa(avx2 avx2.h Avx2 -mavx2 -mfma -mf16c)
  opsmith_define_isa(avx512 avx512.h Avx512 ${OPSMITH_avx2_FLAGS}
    -mavx512f -mavx512cd -mavx512bw -mavx512dq -mavx512vl)
  opsmith_extend_isa(avx512vnni avx512 avx512vnni.h Avx512Vnni -mavx512vnni)
endif()

# Where a vector level always runs, the scalar one is only a reference, and is built to compile fast.
if(NOT OPSMITH_ISAS STREQUAL "scalar")
  set(OPSMITH_scalar_FLAGS -O1)
endif()

set(isa_calls "")
foreach(isa IN LISTS OPSMITH_ISAS)
  string(APPEND isa_calls " X(${isa}, ${OPSMITH_${isa}_BASE}, __VA_ARGS__)")
endforeach()
file(CONFIGURE OUTPUT generated/built_isas.h
  CONTENT "#pragma once\n#define OPSMITH_FOR_EACH_BUILT_ISA(X, ...)@isa_calls@\n")

# Compiles sources for one level, in its namespace (see src/simd/target.h).
function(opsmith_add_isa_objects target isa)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE opsmith_internal)
  target_compile_options(${target} PRIVATE ${OPSMITH_${isa}_FLAGS})
  # Butterflies are written with operators, and no result of theirs has to match another level's.
  set_source_files_properties(${PROJECT_SOURCE_DIR}/src/kernels/fft/kernels.cpp
    PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
  target_compile_definitions(${target} PRIVATE
    OPSMITH_TARGET=${isa}
    OPSMITH_TARGET_HEADER="simd/${OPSMITH_${isa}_HEADER}"
    OPSMITH_TARGET_VECTOR=${OPSMITH_${isa}_VECTOR})
endfunction()
