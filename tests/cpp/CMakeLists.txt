include(GoogleTest.cmake)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
if(CMAKE_CROSSCOMPILING)
  list(FILTER test_sources EXCLUDE REGEX "/cpp/gpu/")
endif()
set(file_fuzzer_sources ../fuzz/damaged_files.cpp ../fuzz/program_files.cpp)
add_library(opsmith_test_objects OBJECT ${test_sources} ../fuzz/index_operators.cpp ${file_fuzzer_sources})
opsmith_compile_by_folder(opsmith_test_objects)
target_include_directories(opsmith_test_objects PRIVATE .)
target_include_directories(opsmith_test_objects SYSTEM PRIVATE ${json_include_directory})
# Optimising the tests themselves would take longer than it saves.
target_compile_options(opsmith_test_objects PRIVATE -O1)
target_link_libraries(opsmith_test_objects
  PUBLIC opsmith_internal opsmith_blas GTest::gtest_main OpenMP::OpenMP_CXX)
target_link_options(opsmith_test_objects PUBLIC -Wl,--wrap=posix_memalign)
foreach(isa IN LISTS OPSMITH_ISAS)
  opsmith_add_isa_objects(opsmith_probe_${isa} ${isa} simd/probe.cpp)
  list(APPEND probe_objects $<TARGET_OBJECTS:opsmith_probe_${isa}>)
  if(NOT isa STREQUAL "scalar")
    list(APPEND vector_objects $<TARGET_OBJECTS:opsmith_${isa}>)
  endif()
endforeach()

add_executable(opsmith_tests ${probe_objects})
target_link_libraries(opsmith_tests PRIVATE opsmith_test_objects opsmith)
include(OtherCpus.cmake)

if(vector_objects)
  add_test(NAME levels_share_no_code COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
    "-DOBJECTS=${vector_objects}" "-DISAS=${OPSMITH_ISAS}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/levels_share_no_code.cmake)
endif()

# The rest runs programs directly.
if(CMAKE_CROSSCOMPILING)
  return()
endif()

add_test(NAME core COMMAND opsmith_tests --gtest_brief=1)
add_subdirectory(gpu/emulator)
target_compile_definitions(opsmith_test_objects PRIVATE
  OPSMITH_EMULATOR="$<TARGET_FILE:opsmith_emulator>")

# A program of its own, so that ThreadSanitizer need not build the other tests, or meet OpenMP.
add_executable(opsmith_thread_tests
  embedding/threads.cpp graph/threads.cpp language/threads.cpp runtime/threads.cpp serving/threads.cpp)
target_link_libraries(opsmith_thread_tests PRIVATE opsmith_internal opsmith GTest::gtest_main)
add_test(NAME threads COMMAND opsmith_thread_tests --gtest_brief=1)

# Where AVX-512 cannot run, the generic bodies are tested at its width all the same: the scalar
# level's kernels are built again, on 16 portable lanes.
file(STRINGS /proc/cpuinfo native_16_lanes REGEX avx512vl LIMIT_COUNT 1)
if(NOT native_16_lanes)
  set(OPSMITH_scalar_VECTOR Portable<16>)
  opsmith_add_isa_objects(opsmith_wide scalar ${kernel_sources})
  target_compile_options(opsmith_wide PRIVATE -Og)
  add_executable(opsmith_wide_tests ${probe_objects} ${vector_objects})
  target_link_libraries(opsmith_wide_tests PRIVATE opsmith_test_objects opsmith_baseline opsmith_wide)
  add_test(NAME core_at_16_lanes COMMAND opsmith_wide_tests --gtest_brief=1 --gtest_filter=*/scalar)
endif()

# A sanitizer's runtime cannot be preloaded into programs that were built without it.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  foreach(precision s d c z)
    add_test(NAME netlib_${precision}gemm COMMAND ${CMAKE_COMMAND} -DPRECISION=${precision}
      -DPROGRAMS=/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/blas -DLIBRARY=$<TARGET_FILE:opsmith_blas>
      -P ${CMAKE_CURRENT_SOURCE_DIR}/gemm/netlib.cmake)
    set_tests_properties(netlib_${precision}gemm PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED PROCESSORS 2)
  endforeach()
endif()

add_test(NAME installed_package COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR}
  -DEXAMPLES=${PROJECT_SOURCE_DIR}/examples -DCOMPILER=${CMAKE_CXX_COMPILER}
  "-DFLAGS=${CMAKE_CXX_FLAGS}" -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)

if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(fuzz_indices ../fuzz/index_operators.cpp)
  target_link_libraries(fuzz_indices PRIVATE opsmith -fsanitize=fuzzer)
  function(opsmith_add_file_fuzzer target function)
    add_executable(${target} ${file_fuzzer_sources})
    target_compile_definitions(${target} PRIVATE OPSMITH_FUZZED=${function})
    target_include_directories(${target} SYSTEM PRIVATE ${json_include_directory})
    target_link_libraries(${target} PRIVATE opsmith opsmith_internal -fsanitize=fuzzer)
  endfunction()
  opsmith_add_file_fuzzer(fuzz_programs open_damaged_program)
  opsmith_add_file_fuzzer(fuzz_deltas apply_damaged_delta)
endif()

# The Python tests make the files that these three serve.
add_executable(opsmith_generate_tokens ${PROJECT_SOURCE_DIR}/examples/generate_tokens.cpp)
target_link_libraries(opsmith_generate_tokens PRIVATE opsmith)
add_executable(opsmith_serve_recommender ${PROJECT_SOURCE_DIR}/examples/serve_recommender.cpp)
target_link_libraries(opsmith_serve_recommender PRIVATE opsmith)
if(OPSMITH_BUILD_TORCH)
  get_directory_property(torch DIRECTORY ${PROJECT_SOURCE_DIR}/bindings/torch DEFINITION torch_directory)
  add_executable(opsmith_serve_scripted ${PROJECT_SOURCE_DIR}/examples/libtorch/serve_scripted.cpp)
  target_include_directories(opsmith_serve_scripted PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(opsmith_serve_scripted SYSTEM PRIVATE ${torch}/include)
  target_compile_options(opsmith_serve_scripted PRIVATE -O0)
  target_link_directories(opsmith_serve_scripted PRIVATE ${torch}/lib)
  # FBGEMM's libraries need libtorch.so itself, and do not know where it is.
  target_link_libraries(opsmith_serve_scripted PRIVATE
    -Wl,--no-as-needed torch torch_cpu c10 ${CMAKE_DL_LIBS})
endif()

add_executable(opsmith_many_cores EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/many_cores.cpp)
target_link_libraries(opsmith_many_cores PRIVATE opsmith)

# So that the examples are linted with everything else.
file(GLOB example_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/*.cpp)
list(FILTER example_sources EXCLUDE REGEX "/gpu_lookup.cpp$")
add_library(opsmith_examples OBJECT EXCLUDE_FROM_ALL ${example_sources})
target_link_libraries(opsmith_examples PRIVATE opsmith)
