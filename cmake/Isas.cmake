# The instruction-set levels of this build, slowest first. Dispatch and tests follow this list.

set(OPSMITH_ISAS "")

macro(opsmith_define_isa name header vector)
  set(OPSMITH_${name}_HEADER ${header})
  set(OPSMITH_${name}_VECTOR ${vector})
  set(OPSMITH_${name}_FLAGS ${ARGN})
  list(APPEND OPSMITH_ISAS ${name})
endmacro()

# A level that builds only these files of src/kernels, and takes the other tables from its base.
macro(opsmith_extend_isa name base files header vector)
  opsmith_define_isa(${name} ${header} ${vector} ${OPSMITH_${base}_FLAGS} ${ARGN})
  set(OPSMITH_${name}_BASES ${base} ${OPSMITH_${base}_BASES})
  set(OPSMITH_${name}_FILES ${files})
endmacro()

opsmith_define_isa(scalar portable.h Portable<1>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  opsmith_define_isa(sse2 sse2.h Sse2)
  opsmith_extend_isa(sse41 sse2 "gemm/decoding;gemm/integers;serving/kernels"
    sse41.h Sse41 -msse4.1)
  opsmith_define_isa(avx2 avx2.h Avx2 -mavx2 -mfma -mf16c)
  opsmith_extend_isa(avxvnni avx2 "gemm/integers;conv/codes" avxvnni.h AvxVnni -mavxvnni)
  opsmith_define_isa(avx512 avx512.h Avx512 ${OPSMITH_avx2_FLAGS}
    -mavx512f -mavx512cd -mavx512bw -mavx512dq -mavx512vl)
  opsmith_extend_isa(avx512vnni avx512 "gemm/integers;conv/codes" avx512vnni.h Avx512Vnni
    -mavx512vnni)
  opsmith_extend_isa(avx512bf16 avx512vnni gemm/bfloat16 avx512bf16.h Avx512Bf16 -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # g++ would hoist a tile's loads until its sums spill.
  opsmith_define_isa(neon aarch64.h Neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  opsmith_extend_isa(neondot neon "gemm/integers;conv/codes" aarch64.h NeonDot
    -march=armv8.2-a+dotprod)
  opsmith_extend_isa(neoni8mm neon "gemm/integers;conv/codes" aarch64.h NeonI8mm
    -march=armv8.2-a+dotprod+i8mm)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^arm")
  opsmith_define_isa(neon armv7.h Neon -mfpu=neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  opsmith_extend_isa(neonfp16 neon "gemm/floats;gemm/decoding;serving/kernels"
    armv7.h NeonFp16 -mfpu=neon-vfpv4 $<$<CXX_COMPILER_ID:GNU>:-mfp16-format=ieee>)
  # It lets g++ use NEON for operators on vectors of floats. The rest takes back all else.
  set(fft_flags $<$<CXX_COMPILER_ID:GNU>:-funsafe-math-optimizations> -fno-associative-math
    -fno-reciprocal-math -fsigned-zeros)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "riscv64" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang"
    AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 19)
  # Linux allows misaligned scalars. Unless told so, clang builds each factor of a tile from bytes.
  opsmith_define_isa(rvv rvv.h Rvv<4> -march=rv64gcv -mno-scalar-strict-align)
  opsmith_define_isa(rvv256 rvv.h Rvv<8> -march=rv64gcv_zvl256b -mno-scalar-strict-align)
endif()

if(OPSMITH_LEVELS)
  set(wanted scalar ${OPSMITH_LEVELS})
  foreach(isa IN LISTS OPSMITH_LEVELS)
    list(APPEND wanted ${OPSMITH_${isa}_BASES})
  endforeach()
  list(JOIN wanted "|" wanted)
  list(FILTER OPSMITH_ISAS INCLUDE REGEX "^(${wanted})$")
endif()

# Where a vector level always runs, the scalar one is only a reference, and is built to compile fast.
if(OPSMITH_ISAS MATCHES "sse2|avx|neondot")
  set(OPSMITH_scalar_FLAGS -O1)
endif()

# For each file that some level rebuilds, and for the other files, a macro that calls
# X(level, the level whose table it uses, ...). src/kernels/dispatch.h expands them.
set(macros "#pragma once\n")
foreach(file other_files gemm/floats gemm/decoding gemm/integers gemm/bfloat16 conv/codes
    serving/kernels)
  string(MAKE_C_IDENTIFIER ${file} identifier)
  string(APPEND macros "#define OPSMITH_OWNERS_OF_${identifier}(X, ...)")
  foreach(isa IN LISTS OPSMITH_ISAS)
    foreach(owner ${isa} ${OPSMITH_${isa}_BASES})
      if(NOT OPSMITH_${owner}_FILES OR file IN_LIST OPSMITH_${owner}_FILES)
        string(APPEND macros " X(${isa}, ${owner}, __VA_ARGS__)")
        break()
      endif()
    endforeach()
  endforeach()
  string(APPEND macros "\n")
endforeach()
list(TRANSFORM OPSMITH_ISAS REPLACE ".+" "X(\\0, \\0, __VA_ARGS__)" OUTPUT_VARIABLE own_tables)
list(JOIN own_tables " " own_tables)
string(APPEND macros "#define OPSMITH_OWNERS_OF_every_level(X, ...) ${own_tables}\n")
file(CONFIGURE OUTPUT generated/built_isas.h CONTENT "@macros@")

# Compiles sources for one level, in its namespace (see src/simd/target.h).
function(opsmith_add_isa_objects target isa)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE opsmith_internal)
  target_compile_options(${target} PRIVATE ${OPSMITH_${isa}_FLAGS})
  # Butterflies are written with operators, and no result of theirs has to match another level's.
  set_source_files_properties(${PROJECT_SOURCE_DIR}/src/kernels/signal/fft/kernels.cpp
    PROPERTIES COMPILE_OPTIONS "-ffp-contract=fast;${fft_flags}")
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_definitions(${target} PRIVATE
    OPSMITH_TARGET=${isa}
    OPSMITH_TARGET_HEADER="simd/${OPSMITH_${isa}_HEADER}"
    OPSMITH_TARGET_VECTOR=${OPSMITH_${isa}_VECTOR})
endfunction()
