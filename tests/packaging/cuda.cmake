include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

install_tessera()
run(${configure} -S "${consumer}" -B mixed "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DCOMPONENTS=cuda
    "-DCMAKE_CUDA_COMPILER=${NVCC}" -DCMAKE_CUDA_ARCHITECTURES=${ARCHITECTURE}-real
    -DCMAKE_CUDA_FLAGS=--Werror=all-warnings)
run("${CMAKE_COMMAND}" --build mixed --target cpp_first cu_first --parallel 1)

set(ENV{CUDA_VISIBLE_DEVICES} -1)
foreach(program cpp_first cu_first)
  execute_process(COMMAND "${WORK}/mixed/${program}" OUTPUT_VARIABLE ${program} COMMAND_ERROR_IS_FATAL ANY)
endforeach()
if(NOT cpp_first STREQUAL cu_first)
  message(FATAL_ERROR "The link order matters:\n${cpp_first}\n${cu_first}")
endif()
if(NOT cu_first MATCHES "^([^\n]*0x1[^\n]*)\n([^\n]*)\n[^\n]*or use Cpu tensors" OR NOT CMAKE_MATCH_1 STREQUAL CMAKE_MATCH_2)
  message(FATAL_ERROR "Wanted one gradient twice, and the error for a missing GPU:\n${cu_first}")
endif()
message(STATUS "Both link orders print:\n${cu_first}")
