# What the packaging tests share. Each starts from an empty folder WORK.
cmake_minimum_required(VERSION 3.21)

set(consumer "${CMAKE_CURRENT_LIST_DIR}/consumer")
set(configure "${CMAKE_COMMAND}" -G "${GENERATOR}" "-DCMAKE_CXX_COMPILER=${COMPILER}")
set(without_zlib -DCMAKE_DISABLE_FIND_PACKAGE_ZLIB=ON)
set(without_json -DCMAKE_DISABLE_FIND_PACKAGE_nlohmann_json=ON)
set(without_pcre2 -DCMAKE_DISABLE_FIND_PACKAGE_PCRE2=ON)
set(without_mpi -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON)
set(without_cuda -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON)
set(webp_photo "${ROOT}/tests/data/images/lossy.webp")
unset(ENV{CXXFLAGS})
file(REMOVE_RECURSE "${WORK}")
file(MAKE_DIRECTORY "${WORK}")

function(run)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY "${WORK}" COMMAND_ECHO STDOUT COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# The command must fail, and say `sentence`.
function(run_to_failure sentence)
  execute_process(COMMAND ${ARGN} WORKING_DIRECTORY "${WORK}" COMMAND_ECHO STDOUT RESULT_VARIABLE status
                  ERROR_VARIABLE output)
  string(REGEX REPLACE "[ \n]+" " " output "${output}")
  string(FIND "${output}" "${sentence}" position)
  if(status EQUAL 0 OR position EQUAL -1)
    message(FATAL_ERROR "Wanted a failure with \"${sentence}\"; got status ${status} and: ${output}")
  endif()
endfunction()

# Installs into WORK/installed. That needs no dependency, and gives every component.
function(install_tessera)
  run(${configure} -S "${ROOT}" -B tessera ${without_zlib} ${without_json} ${without_pcre2} ${without_mpi} ${without_cuda}
      "-DCMAKE_INSTALL_PREFIX=${WORK}/installed")
  run("${CMAKE_COMMAND}" --install tessera)
endfunction()

# Builds and runs the consumer's `programs` in the folder `build`, and checks that Tessera left no mark on its project.
# The remaining arguments configure it.
function(consume build programs)
  run(${configure} -S "${consumer}" -B ${build} -DCMAKE_EXPORT_COMPILE_COMMANDS=ON ${ARGN})
  foreach(program IN LISTS programs)
    run("${CMAKE_COMMAND}" --build ${build} --target ${program})
    run("${WORK}/${build}/${program}")
  endforeach()

  file(STRINGS "${WORK}/${build}/compile_commands.json" commands REGEX "\"command\"")
  list(FILTER commands EXCLUDE REGEX "tessera-(kernels|webp|cudnn-attention)\\.cpp")
  if(commands MATCHES " -(W|m|O|D)[^ ]*")
    message(FATAL_ERROR "The project inherited the flag${CMAKE_MATCH_0}.")
  endif()
  foreach(command IN LISTS commands)
    if(NOT command MATCHES "consumer/(core|data|io|text)\\.cpp")
      message(FATAL_ERROR "The project inherited a program: ${command}")
    endif()
  endforeach()
  execute_process(COMMAND "${CMAKE_CTEST_COMMAND}" -N WORKING_DIRECTORY "${WORK}/${build}" OUTPUT_VARIABLE tests)
  if(NOT tests MATCHES "Total Tests: 0")
    message(FATAL_ERROR "The project inherited tests: ${tests}")
  endif()
  run("${CMAKE_COMMAND}" --install ${build} --prefix ${build}/installed)
  if(EXISTS "${WORK}/${build}/installed")
    message(FATAL_ERROR "The project inherited install rules.")
  endif()
endfunction()
