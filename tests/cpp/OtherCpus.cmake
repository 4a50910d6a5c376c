# The same test program on older and newer CPUs, under qemu-user. Each must choose the level that
# is named, and runs the tests of the code that is new on it.

# Sets `result` to the suites that reach the kernels that `level` builds. A level that extends
# another builds only some families, and the rest is tested on the other's CPU.
function(opsmith_suites_of result level)
  set(suites *)
  if(OPSMITH_${level}_FILES)
    list(TRANSFORM OPSMITH_${level}_FILES REPLACE "/.*" "/*_test.cpp" OUTPUT_VARIABLE patterns)
    file(GLOB sources ${patterns} simd/*_test.cpp sizes/conv_test.cpp sizes/l*_test.cpp)
    set(suites "")
    foreach(source IN LISTS sources)
      file(STRINGS ${source} lines REGEX "^OPSMITH_TEST_EACH_ISA")
      list(APPEND suites ${lines})
    endforeach()
    list(FILTER suites INCLUDE REGEX .)
    list(TRANSFORM suites REPLACE ".*\\((.*)\\).*" "\\1")
  endif()
  set(${result} ${suites} PARENT_SCOPE)
endfunction()

# An architecture's OLDEST model also runs the tests that are for no level in particular, which
# shows that the code around the kernels uses no newer instruction.
function(opsmith_test_on name model level)
  if(ARGN STREQUAL OLDEST)
    set(others ${OPSMITH_ISAS})
    list(REMOVE_ITEM others ${level})
    list(JOIN others ":*/" others)
    set(filter -*/${others})
  else()
    opsmith_suites_of(suites ${level})
    list(JOIN suites ".*/${level}:" suites)
    set(filter Isa.*:${suites}.*/${level})
  endif()
  add_test(NAME on_${name} COMMAND qemu-${CMAKE_SYSTEM_PROCESSOR} -L "${OPSMITH_TARGET_ROOT}/"
    -cpu ${model} $<TARGET_FILE:opsmith_tests> --gtest_brief=1 --gtest_filter=${filter})
  # Threads that spin only slow an emulator down.
  set_tests_properties(on_${name} PROPERTIES LABELS emulated
    ENVIRONMENT "OPSMITH_EXPECTED_ISA=${level};OMP_WAIT_POLICY=passive")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  opsmith_test_on(qemu64 qemu64 sse2 OLDEST)
  opsmith_test_on(nehalem Nehalem sse41)
  opsmith_test_on(haswell Haswell avx2)
  # Unlike a CPU, qemu 7 reads the lanes that vmaskmovps leaves out.
  set_property(TEST on_haswell APPEND PROPERTY ENVIRONMENT OPSMITH_READABLE_GUARDS=1)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  opsmith_test_on(cortex_a53 cortex-a53 neon OLDEST)
  opsmith_test_on(neoverse_n1 neoverse-n1 neondot)
  # Without SVE and pointer authentication, which only the C library would use, slowly.
  opsmith_test_on(aarch64_max max,sve=off,pauth=off neoni8mm)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "arm")
  opsmith_test_on(no_neon cortex-a9,neon=off scalar OLDEST)
  opsmith_test_on(cortex_a8 cortex-a8 neon)
  opsmith_test_on(cortex_a15 cortex-a15 neonfp16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "riscv64")
  # Filling idle lanes with ones exposes code that relies on them.
  set(vectors rv64,v=true,vext_spec=v1.0,rvv_ta_all_1s=true,rvv_ma_all_1s=true)
  opsmith_test_on(rv64 rv64 scalar OLDEST)
  opsmith_test_on(vlen128 ${vectors},vlen=128 rvv)
  opsmith_test_on(vlen256 ${vectors},vlen=256 rvv256)
endif()
