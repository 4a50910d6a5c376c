# A driver that runs kernels on the CPU, and packs for it, built from the kernels' own sources.

# AddressSanitizer cannot follow the fibers. A GPU faults on a misaligned access, so this traps too.
add_compile_options(-fno-sanitize=address -fcf-protection=none)
add_library(opsmith_emulator SHARED driver.cpp threads.cpp)
target_link_libraries(opsmith_emulator PRIVATE opsmith_internal ${CMAKE_DL_LIBS})

set(packs ${CMAKE_CURRENT_BINARY_DIR}/opsmith_packs)
function(emulate_family family architecture)
  set(source ${gpu_sources}/${family}/kernels.cu)
  set(target emulated_${family}_${architecture})
  set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
  add_library(${target} MODULE ${source})
  target_include_directories(${target} PRIVATE include)
  target_link_libraries(${target} PRIVATE opsmith_internal opsmith_emulator)
  target_compile_options(${target} PRIVATE -O1 -fno-strict-aliasing
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${family} LIBRARY_OUTPUT_DIRECTORY ${packs}/${architecture})
  set(modules ${modules} ${target} PARENT_SCOPE)
endfunction()

foreach(family IN LISTS gpu_families)
  emulate_family(${family} sm_90)
endforeach()
# Only this family's source differs between architectures. The rest of each pack is links.
emulate_family(tensor_gemm sm_80)
target_compile_definitions(emulated_tensor_gemm_sm_90 PRIVATE __CUDA_ARCH_FEAT_SM90_ALL)
foreach(architecture sm_75 sm_80 sm_90 sm_100 sm_120 gfx1011)
  file(MAKE_DIRECTORY ${packs}/${architecture})
  opsmith_families_for(families ${architecture})
  foreach(family IN LISTS families)
    set(built sm_90)
    if(TARGET emulated_${family}_sm_80)
      set(built sm_80)
    endif()
    if(NOT TARGET emulated_${family}_${architecture})
      file(CREATE_LINK ../${built}/${family}.so ${packs}/${architecture}/${family}.so SYMBOLIC)
    endif()
  endforeach()
  opsmith_index_pack(emulated_${architecture} ${packs}/${architecture} ${architecture} so ${modules})
endforeach()

add_executable(opsmith_gpu_lookup ${PROJECT_SOURCE_DIR}/examples/gpu_lookup.cpp)
target_include_directories(opsmith_gpu_lookup PRIVATE include)
target_link_libraries(opsmith_gpu_lookup PRIVATE opsmith opsmith_emulator)
add_test(NAME gpu_example COMMAND opsmith_gpu_lookup ${packs})
set_tests_properties(gpu_example PROPERTIES
  ENVIRONMENT OPSMITH_GPU_RUNTIME=$<TARGET_FILE:opsmith_emulator>)

add_test(NAME pack_hash COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
  -DWORK=${CMAKE_CURRENT_BINARY_DIR}/pack_hash -P ${CMAKE_CURRENT_SOURCE_DIR}/../pack_hash.cmake)
