# Compiles case CASE of SOURCE with COMPILER, as a user would, and fails unless the first error holds the case's sentence
# and the whole output is short.
cmake_minimum_required(VERSION 3.21)

set(ENV{LC_ALL} C)
if(NOT CASE EQUAL 0)
  set(selection -DCASE=${CASE})
endif()
execute_process(
  COMMAND "${COMPILER}" -std=c++20 -fsyntax-only -Winvalid-pch -fdiagnostics-color=never
          "-I${ROOT}/include" "-I${ROOT}/tests" -include "${PRELUDE}" ${selection} "${SOURCE}"
  RESULT_VARIABLE status
  OUTPUT_VARIABLE output
  ERROR_VARIABLE output)
message("${output}")

if(CASE EQUAL 0)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${SOURCE} must compile when no case is chosen.")
  endif()
  return()
endif()

file(READ "${SOURCE}" text)
if(NOT text MATCHES "CASE *== *${CASE} *// expect: *([^\n]*[^ \n])")
  message(FATAL_ERROR "Case ${CASE} has no \"// expect: sentence\" on its #if line.")
endif()
set(sentence "${CMAKE_MATCH_1}")

if(status EQUAL 0)
  message(FATAL_ERROR "Case ${CASE} compiled. It must fail with: ${sentence}")
endif()
string(REGEX MATCH "error: [^\n]*" first_error "${output}")
if(first_error MATCHES "deleted")  # A deleted function has its sentence in the line that the compiler quotes.
  string(REGEX MATCH "= delete; +// [^\n]*" first_error "${output}")
endif()
string(FIND "${first_error}" "${sentence}" position)
if(position EQUAL -1)
  message(FATAL_ERROR "The first error of case ${CASE} lacks the sentence.\n wanted: ${sentence}\n got: ${first_error}")
endif()

set(too_many_lines 30)
string(REGEX REPLACE "[^\n]+" "" line_ends "${output}")
string(LENGTH "${line_ends}" lines)
if(lines GREATER_EQUAL too_many_lines)
  message(FATAL_ERROR "Case ${CASE} prints ${lines} lines. Keep it under ${too_many_lines}: after a static_assert, "
                      "instantiate nothing that the mistake breaks.")
endif()
