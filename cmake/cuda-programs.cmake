# How nvcc builds Tessera's own tests and examples. None of this reaches a project that uses the library.
if(tessera_cuda_missing)
  message(FATAL_ERROR "TESSERA_BUILD_CUDA is on, but ${tessera_cuda_missing}")
endif()

set(TESSERA_CUDA_ARCHITECTURES "80;90" CACHE STRING "The GPUs to build for, oldest first, such as 80 for sm_80")
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
set(CMAKE_CUDA_ARCHITECTURES OFF)

option(TESSERA_CUDA_FULL "Test every op in every dtype. Slow to build" OFF)

# One PTX serves all architectures, so that the front end runs once. It is kept too, for later GPUs.
list(GET TESSERA_CUDA_ARCHITECTURES 0 oldest)
list(TRANSFORM TESSERA_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE machines)
list(JOIN machines "," machines)
set(tessera_nvcc_flags "--generate-code=arch=compute_${oldest},code=[compute_${oldest},${machines}]" -Xptxas=-warn-spills)
if(TESSERA_BUILD_TESTS AND NOT TESSERA_CUDA_FULL)
  # Register spills, and calls of host functions from device code, are among these warnings. A full build only prints
  # them: it is there to run on a GPU, and has kernels that CI never compiles.
  list(APPEND tessera_nvcc_flags --Werror=all-warnings)
endif()

# As `tessera_add_program`, but by nvcc. `optimization` is for the host code; kernels are always optimised.
function(tessera_add_cuda_program target source directory optimization)
  cmake_path(GET source STEM name)
  cmake_path(ABSOLUTE_PATH source)
  set(wrapper "${CMAKE_CURRENT_BINARY_DIR}/${target}.cu")
  file(CONFIGURE OUTPUT "${wrapper}" CONTENT "#include \"${source}\"\n")
  tessera_add_program(${target} "${wrapper}" "${directory}" ${optimization})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} TESSERA_SOURCE "${source}")
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${tessera_nvcc_flags}>")
  target_link_libraries(${target} PRIVATE tessera::cuda)
endfunction()

# Takes the programs that the target `group` builds out of the default build, which instead compiles and links them as
# one. Call it in their folder.
function(tessera_join_cuda_programs group)
  set(joined ${group}_joined)
  set(unit "${CMAKE_CURRENT_BINARY_DIR}/${joined}.cpp")
  tessera_add_cuda_program(${joined} "${unit}" "${CMAKE_CURRENT_BINARY_DIR}" -O0)
  target_include_directories(${joined} PRIVATE .)
  # In a namespace, a `main` that does not return is no longer special.
  target_compile_options(${joined} PRIVATE --diag-suppress=940 -Xcompiler=-Wno-return-type)

  set(sources "")
  get_target_property(programs ${group} MANUALLY_ADDED_DEPENDENCIES)
  foreach(program IN LISTS programs)
    set_target_properties(${program} PROPERTIES EXCLUDE_FROM_ALL ON)
    get_target_property(libraries ${program} LINK_LIBRARIES)
    target_link_libraries(${joined} PRIVATE ${libraries})
    target_compile_definitions(${joined} PRIVATE $<TARGET_PROPERTY:${program},COMPILE_DEFINITIONS>)

    get_target_property(source ${program} TESSERA_SOURCE)
    list(APPEND sources "${source}")
  endforeach()
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/join_programs.py")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${script}" ${sources})
  find_program(TESSERA_PYTHON python3 REQUIRED)
  execute_process(COMMAND "${TESSERA_PYTHON}" "${script}" ${sources} OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  file(CONFIGURE OUTPUT "${unit}" CONTENT "@text@\nint main() {}\n" @ONLY)
endfunction()
