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

# A library refuses a pack that was built from other sources, even if the version is the same.
# Kernels' arguments embed structs from all over the tree, so this follows every include.
list(TRANSFORM gpu_families REPLACE ".+" "${gpu_sources}/\\0/kernels.cu" OUTPUT_VARIABLE unread)
set(gpu_inputs "")
while(unread)
  list(POP_FRONT unread source)
  if(source IN_LIST gpu_inputs)
    continue()
  endif()
  list(APPEND gpu_inputs ${source})
  file(STRINGS ${source} includes REGEX "^#include \"")
  list(TRANSFORM includes REPLACE "^#include \"([^\"]+)\".*" "\\1")
  list(TRANSFORM includes PREPEND ../include/ REGEX "^opsmith/")
  list(TRANSFORM includes PREPEND ${gpu_sources}/../)
  list(APPEND unread ${includes})
endwhile()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${gpu_inputs})
set(gpu_interface "")
foreach(source IN LISTS gpu_inputs)
  file(SHA1 ${source} hash)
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
