# In a copy of the sources, the packs' hash changes with a header that kernels reach, and only then.

cmake_minimum_required(VERSION 3.24)
file(REMOVE_RECURSE ${WORK})
file(COPY ${ROOT}/cmake ${ROOT}/include ${ROOT}/src DESTINATION ${WORK})
file(WRITE ${WORK}/CMakeLists.txt [[
cmake_minimum_required(VERSION 3.24)
project(hash LANGUAGES NONE)
include(cmake/GpuPack.cmake)
file(WRITE hash.txt ${gpu_interface})
]])

function(hash_after_editing header result)
  file(APPEND ${WORK}/${header} "// Edited.\n")
  execute_process(COMMAND ${CMAKE_COMMAND} -S ${WORK} -B ${WORK}/build
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  file(READ ${WORK}/hash.txt hash)
  set(${result} ${hash} PARENT_SCOPE)
endfunction()

hash_after_editing(src/runtime/team.h before)
hash_after_editing(src/runtime/team.h after)
if(NOT after STREQUAL before)
  message(FATAL_ERROR "The hash depends on a header that no kernel includes")
endif()
foreach(header include/opsmith/embedding.h src/base/rows.h src/kernels/embedding/optimizers/rule.h
               src/gpu/embedding/sort.h src/gpu/tensor_gemm/warpgroup_sums.h)
  hash_after_editing(${header} after)
  if(after STREQUAL before)
    message(FATAL_ERROR "A pack would be accepted after a change to ${header}")
  endif()
  set(before ${after})
endforeach()
file(REMOVE_RECURSE ${WORK})
