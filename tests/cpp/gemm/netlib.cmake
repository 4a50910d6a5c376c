# Runs netlib's level-3 test programs for one precision with LIBRARY in front of the reference BLAS.
# They exit with 0 whatever happens, and would pass on the reference alone.

if(NOT EXISTS "${PROGRAMS}/xblat3s")
  message("SKIPPED: netlib's test programs are missing (Debian: libblas-test)")
  return()
endif()

function(require_passes program input routine passes)
  # The largest size that the programs allow spans several tiles and panels.
  file(READ ${PROGRAMS}/${input} settings)
  string(REGEX REPLACE "\n[0-9 ]+VALUES OF N" "\n0 1 2 7 17 65 VALUES OF N" settings "${settings}")
  string(REGEX REPLACE "\n[0-9]+ +NUMBER OF VALUES OF N" "\n6 NUMBER OF VALUES OF N" settings "${settings}")
  string(REGEX REPLACE "(\n(cblas_.|[SDCZ])(SY|HE|TR|sy|he|tr)[A-Za-z2]+ +)T" "\\1F" settings "${settings}")
  set(report_file ${CMAKE_CURRENT_BINARY_DIR}/${PRECISION}blat3.out)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${input} "${settings}")
  file(WRITE ${report_file} "")
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env LD_LIBRARY_PATH=${PROGRAMS} LD_PRELOAD=${LIBRARY} LD_DEBUG=bindings
      ${PROGRAMS}/${program}
    INPUT_FILE ${CMAKE_CURRENT_BINARY_DIR}/${input} OUTPUT_VARIABLE report ERROR_VARIABLE bindings)
  file(READ ${report_file} written)
  string(APPEND report "${written}")
  string(TOLOWER "${report}" lower)
  string(REGEX MATCHALL "${PRECISION}gemm +passed" passed "${lower}")
  list(LENGTH passed count)
  if(NOT count EQUAL passes OR report MATCHES "\\*\\*\\*\\*\\*")
    message(FATAL_ERROR "${program} failed:\n${report}")
  endif()
  if(NOT bindings MATCHES "libopsmith_blas[^\n]*: normal symbol `${routine}'")
    message(FATAL_ERROR "${program} did not call opsmith's ${routine}")
  endif()
endfunction()

require_passes(xblat3${PRECISION} ${PRECISION}blat3.in ${PRECISION}gemm_ 2)
require_passes(x${PRECISION}cblat3 ${PRECISION}in3 cblas_${PRECISION}gemm 3)
