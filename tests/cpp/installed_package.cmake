# Installs the library, then builds and runs the examples as a project of their own.

set(work ${BUILD}/installed_package)
file(REMOVE_RECURSE ${work})
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/prefix)
run(${CMAKE_COMMAND} -S ${EXAMPLES} -B ${work}/build -DCMAKE_PREFIX_PATH=${work}/prefix
  -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_CXX_FLAGS=${FLAGS})
run(${CMAKE_COMMAND} --build ${work}/build)
run(${work}/build/train_embeddings)
run(${work}/build/train_raw_ids)
run(${work}/build/serve_embeddings)
run(${work}/build/planned_layers)
run(${work}/build/build_program ${work}/program)
run(${work}/build/run_program ${work}/program 3,1,4 1,1,0)
