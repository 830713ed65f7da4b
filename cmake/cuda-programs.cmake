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

option(TESSERA_CUDA_FULL "Optimise every kernel, and test every op in every dtype. Slow to build" OFF)

# One PTX serves all architectures, so that the front end runs once. It is kept too, for later GPUs.
list(GET TESSERA_CUDA_ARCHITECTURES 0 oldest)
list(TRANSFORM TESSERA_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE machines)
list(JOIN machines "," machines)
set(tessera_nvcc_flags "--generate-code=arch=compute_${oldest},code=[compute_${oldest},${machines}]")
if(TESSERA_BUILD_TESTS AND NOT TESSERA_CUDA_FULL)
  # Register spills, and calls of host functions from device code, are among these warnings. A full build only prints
  # them: it is there to run on a GPU, and has kernels that CI never compiles.
  list(APPEND tessera_nvcc_flags --Werror=all-warnings)
endif()

# As `tessera_add_program`, but by nvcc; `optimization` is for the host code. A last argument QUICK leaves the kernels
# unoptimised, unless TESSERA_CUDA_FULL is on: they then compile far faster, but spill.
function(tessera_add_cuda_program target source directory optimization)
  cmake_path(GET source STEM name)
  cmake_path(ABSOLUTE_PATH source)
  set(wrapper "${CMAKE_CURRENT_BINARY_DIR}/${target}.cu")
  file(CONFIGURE OUTPUT "${wrapper}" CONTENT "#include \"${source}\"\n")
  tessera_add_program(${target} "${wrapper}" "${directory}" ${optimization})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name})
  set(kernels -Xptxas=-warn-spills)
  if("QUICK" IN_LIST ARGN AND NOT TESSERA_CUDA_FULL)
    set(kernels --Ofast-compile=max)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${tessera_nvcc_flags};${kernels}>")
  target_link_libraries(${target} PRIVATE tessera::cuda)
endfunction()
