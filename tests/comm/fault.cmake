# Runs the list COMMAND, which must end soon, with a status other than 0 and a message that matches MESSAGE.
execute_process(COMMAND ${COMMAND} TIMEOUT 40 RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
if(status STREQUAL "0" OR status MATCHES "timeout" OR NOT "${status}\n${output}" MATCHES "${MESSAGE}"
   OR output MATCHES "Sanitizer")
  message(FATAL_ERROR "Wanted a failure that says \"${MESSAGE}\"; got status \"${status}\" and:\n${output}")
endif()
