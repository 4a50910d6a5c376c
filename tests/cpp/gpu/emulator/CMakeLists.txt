# A driver that runs kernels on the CPU, and packs for it, built from the kernels' own sources.

# AddressSanitizer cannot follow the fibers. A GPU faults on a misaligned access, so this traps too.
add_compile_options(-fno-sanitize=address -fcf-protection=none)
add_library(opsmith_emulator SHARED driver.cpp threads.cpp)
target_link_libraries(opsmith_emulator PRIVATE opsmith_internal ${CMAKE_DL_LIBS})

set(packs ${CMAKE_CURRENT_BINARY_DIR}/opsmith_packs)
foreach(family IN LISTS gpu_families)
  set(source ${gpu_sources}/${family}/kernels.cu)
  set_source_files_properties(${source} PROPERTIES LANGUAGE CXX)
  add_library(emulated_${family} MODULE ${source})
  target_include_directories(emulated_${family} PRIVATE include)
  target_link_libraries(emulated_${family} PRIVATE opsmith_internal opsmith_emulator)
  target_compile_options(emulated_${family} PRIVATE -O1 -fno-strict-aliasing
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  set_target_properties(emulated_${family} PROPERTIES
    PREFIX "" OUTPUT_NAME ${family} LIBRARY_OUTPUT_DIRECTORY ${packs}/sm_90)
  list(APPEND modules emulated_${family})
endforeach()

foreach(architecture sm_80 gfx1011)
  file(MAKE_DIRECTORY ${packs}/${architecture})
  foreach(family IN LISTS gpu_families)
    file(CREATE_LINK ../sm_90/${family}.so ${packs}/${architecture}/${family}.so SYMBOLIC)
  endforeach()
endforeach()
foreach(architecture sm_80 sm_90 gfx1011)
  opsmith_index_pack(emulated_${architecture} ${packs}/${architecture} ${architecture} so ${modules})
endforeach()
