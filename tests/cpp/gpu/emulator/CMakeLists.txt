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

file(MAKE_DIRECTORY ${packs}/sm_80 ${packs}/gfx1011)
foreach(family IN LISTS gpu_families)
  emulate_family(${family} sm_90)
  if(family STREQUAL tensor_gemm)
    # Only this family's source differs between architectures.
    target_compile_definitions(emulated_${family}_sm_90 PRIVATE __CUDA_ARCH_FEAT_SM90_ALL)
    emulate_family(${family} sm_80)
  else()
    file(CREATE_LINK ../sm_90/${family}.so ${packs}/sm_80/${family}.so SYMBOLIC)
    file(CREATE_LINK ../sm_90/${family}.so ${packs}/gfx1011/${family}.so SYMBOLIC)
  endif()
endforeach()
foreach(architecture sm_80 sm_90 gfx1011)
  opsmith_index_pack(emulated_${architecture} ${packs}/${architecture} ${architecture} so ${modules})
endforeach()
