# Compiles case CASE of SOURCE with COMPILER, and fails unless the first error holds the case's sentence.
cmake_minimum_required(VERSION 3.21)

set(ENV{LC_ALL} C)
if(NOT CASE EQUAL 0)
  set(selection -DCASE=${CASE})
endif()
execute_process(
  COMMAND "${COMPILER}" -std=c++20 -fsyntax-only -Wfatal-errors -Winvalid-pch -fdiagnostics-color=never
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
string(FIND "${first_error}" "${sentence}" position)
if(position EQUAL -1)
  message(FATAL_ERROR "The first error of case ${CASE} lacks the sentence.\n wanted: ${sentence}\n got: ${first_error}")
endif()
