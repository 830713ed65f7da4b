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

# Makes the OBJECT library `target` of the device code alone in `source`, for the oldest architecture and hardly
# optimised. That shows whether the kernels compile, in a quarter of a program's time, but not whether they spill.
function(tessera_compile_kernels target source)
  set_source_files_properties("${source}" PROPERTIES LANGUAGE CUDA)
  add_library(${target} OBJECT "${source}")
  set_target_properties(${target} PROPERTIES CUDA_PTX_COMPILATION ON CUDA_COMPILER_LAUNCHER "")
  list(GET TESSERA_CUDA_ARCHITECTURES 0 oldest)
  set(flags -arch=sm_${oldest} --Ofast-compile=max --Werror=all-warnings)
  target_compile_options(${target} PRIVATE ${flags})
  target_link_libraries(${target} PRIVATE tessera::cuda)
  add_custom_command(OUTPUT ${target}.cubin
                     COMMAND "${CMAKE_CUDA_COMPILER}" ${flags} -cubin $<TARGET_OBJECTS:${target}> -o ${target}.cubin
                     DEPENDS ${target} $<TARGET_OBJECTS:${target}> VERBATIM)
  add_custom_target(${target}_cubin ALL DEPENDS ${target}.cubin)
endfunction()

# Takes the programs that the target `group` builds out of the default build. A thorough one compiles and links them as
# one instead. Call it in their folder.
function(tessera_join_cuda_programs group)
  get_target_property(programs ${group} MANUALLY_ADDED_DEPENDENCIES)
  set_target_properties(${programs} PROPERTIES EXCLUDE_FROM_ALL ON)
  if(TESSERA_TEST_THOROUGH)
    set(joined "${CMAKE_CURRENT_BINARY_DIR}/${group}_joined")
    file(CONFIGURE OUTPUT "${joined}.cpp" CONTENT "#include \"${joined}.hpp\"\nint main() {}\n")
    tessera_add_cuda_program(${group}_joined "${joined}.cpp" "${CMAKE_CURRENT_BINARY_DIR}" -O0)
    tessera_join_sources(${group}_joined "${joined}.hpp" ${programs})
  endif()
endfunction()
