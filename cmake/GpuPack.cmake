# What a pack of GPU kernels holds. Both the library and the packs include this.

get_filename_component(gpu_sources ${CMAKE_CURRENT_LIST_DIR}/../src/gpu ABSOLUTE)
file(GLOB gpu_families CONFIGURE_DEPENDS RELATIVE ${gpu_sources} ${gpu_sources}/*/kernels.cu)
list(TRANSFORM gpu_families REPLACE "/kernels.cu" "")

# Sets `result` to the families in the pack for `architecture`.
function(opsmith_families_for result architecture)
  set(families ${gpu_families})
  if(NOT architecture MATCHES "^sm_([0-9]+)$" OR CMAKE_MATCH_1 LESS 80)
    list(REMOVE_ITEM families tensor_gemm)
  endif()
  set(${result} ${families} PARENT_SCOPE)
endfunction()

# A library refuses a pack whose kernels take other arguments, even if the version is the same.
file(GLOB_RECURSE argument_headers CONFIGURE_DEPENDS ${gpu_sources}/arguments.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${argument_headers})
set(gpu_interface "")
foreach(header IN LISTS argument_headers)
  file(SHA1 ${header} hash)
  string(SHA1 gpu_interface "${gpu_interface}${hash}")
endforeach()

# Adds `target`, which writes the index of the code objects FAMILY.`extension` in `folder`, after
# the files or targets that follow.
function(opsmith_index_pack target folder architecture extension)
  opsmith_families_for(families ${architecture})
  list(TRANSFORM families APPEND .${extension} OUTPUT_VARIABLE names)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/WritePackIndex.cmake)
  add_custom_command(OUTPUT ${folder}/index.txt DEPENDS ${script} ${ARGN} VERBATIM
    WORKING_DIRECTORY ${folder}
    COMMAND ${CMAKE_COMMAND} -DVERSION=${version} -DINTERFACE=${gpu_interface}
      -DARCHITECTURE=${architecture} "-DFILES=${names}" -P ${script})
  add_custom_target(${target} ALL DEPENDS ${folder}/index.txt)
endfunction()
