# Runs PROGRAM, and fails unless it prints exactly the file EXPECTED.
execute_process(COMMAND "${PROGRAM}" OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
file(READ "${EXPECTED}" expected)
if(NOT output STREQUAL expected)
  message("${output}")
  message(FATAL_ERROR "The output above differs from ${EXPECTED}.")
endif()
