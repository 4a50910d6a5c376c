# Fails if a vector level's objects export a function that is not that level's own. The linker
# could give such a copy to baseline callers, who would then crash on an older CPU.

list(REMOVE_ITEM ISAS scalar)
list(JOIN ISAS "|" levels)
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(TOLOWER "${symbols}" symbols)
if(NOT symbols MATCHES "${levels}")
  message(FATAL_ERROR "nm listed no kernels")
endif()
string(REGEX MATCHALL " [tw] [^\n]+" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "${levels}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Shared between levels: ${functions}")
endif()
