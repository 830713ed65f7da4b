# Looks for what tessera::cuda links. Leaves `tessera_cuda_missing` empty, or sets it to a sentence about what is absent.

# Defines tessera_vendor::`name`. Python packages bring only the `versioned` file, without the usual link to it.
function(_tessera_find_gpu_library name versioned)
  string(TOUPPER ${name} upper)
  find_path(${upper}_INCLUDE_DIR ${name}.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(${upper}_LIBRARY NAMES ${name} ${versioned} NAMES_PER_DIR HINTS "${CUDAToolkit_LIBRARY_DIR}")
  mark_as_advanced(${upper}_INCLUDE_DIR ${upper}_LIBRARY)
  if(${upper}_INCLUDE_DIR AND ${upper}_LIBRARY AND NOT TARGET tessera_vendor::${name})
    add_library(tessera_vendor::${name} UNKNOWN IMPORTED)
    set_target_properties(tessera_vendor::${name} PROPERTIES IMPORTED_LOCATION "${${upper}_LIBRARY}"
                                                             INTERFACE_INCLUDE_DIRECTORIES "${${upper}_INCLUDE_DIR}")
  endif()
endfunction()

# Where NVIDIA's cuDNN front end is installed, gives all that links `target` one object file, which switches cuDNN's
# fused attention on. An installed copy looks for the front end anew, on the machine that uses it.
function(tessera_link_cudnn_attention target)
  if(tessera_cuda_missing OR CMAKE_DISABLE_FIND_PACKAGE_cudnn_frontend)
    return()
  endif()
  if(NOT TARGET tessera_cudnn_attention)
    find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS "${CUDNN_INCLUDE_DIR}")
    mark_as_advanced(CUDNN_FRONTEND_INCLUDE_DIR)
    if(NOT CUDNN_FRONTEND_INCLUDE_DIR)
      return()
    endif()
    file(STRINGS "${CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend_version.h" version
         REGEX "define CUDNN_FRONTEND_M(AJ|IN)OR_VERSION")
    string(REGEX MATCHALL "[0-9]+" version "${version}")
    list(JOIN version . version)
    if(version VERSION_LESS 1.18)
      message(STATUS "The cuDNN front end in ${CUDNN_FRONTEND_INCLUDE_DIR} is ${version}. Tessera needs 1.18 or later.")
      return()
    endif()
    add_library(tessera_cudnn_attention OBJECT EXCLUDE_FROM_ALL
                "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/tessera-cudnn-attention.cpp")
    set_target_properties(tessera_cudnn_attention PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
    # It only describes work to cuDNN, and optimising it would take minutes.
    target_compile_options(tessera_cudnn_attention PRIVATE -O0 -g0)
    target_include_directories(tessera_cudnn_attention SYSTEM PRIVATE "${CUDNN_FRONTEND_INCLUDE_DIR}"
                                                                      ${CUDAToolkit_INCLUDE_DIRS})
    target_link_libraries(tessera_cudnn_attention PRIVATE tessera::tessera tessera_vendor::cudnn)
  endif()
  set_property(TARGET ${target} APPEND PROPERTY INTERFACE_LINK_LIBRARIES
               "$<BUILD_INTERFACE:tessera_cudnn_attention>" "$<BUILD_INTERFACE:$<TARGET_OBJECTS:tessera_cudnn_attention>>")
endfunction()

set(tessera_cuda_missing "")
find_package(CUDAToolkit 12.8 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT TARGET CUDA::cublas)
  set(tessera_cuda_missing
      "tessera::cuda needs CUDA 12.8 or later with cuBLAS, which was not found. Set CUDAToolkit_ROOT to its folder.")
  return()
endif()

_tessera_find_gpu_library(cudnn libcudnn.so.9)
_tessera_find_gpu_library(nccl libnccl.so.2)
if(NOT TARGET tessera_vendor::cudnn)
  set(tessera_cuda_missing "tessera::cuda needs cuDNN 9, which was not found. Add its folder to CMAKE_PREFIX_PATH.")
elseif(NOT TARGET tessera_vendor::nccl)
  set(tessera_cuda_missing "tessera::cuda needs NCCL 2, which was not found. Add its folder to CMAKE_PREFIX_PATH.")
else()
  file(STRINGS "${NCCL_INCLUDE_DIR}/nccl.h" _tessera_nccl REGEX "define NCCL_M(AJ|IN)OR ")
  string(REGEX MATCHALL "[0-9]+" _tessera_nccl "${_tessera_nccl}")
  list(JOIN _tessera_nccl . _tessera_nccl)
  if(_tessera_nccl VERSION_LESS 2.27)
    set(tessera_cuda_missing
        "tessera::cuda needs NCCL 2.27 or later, and ${NCCL_INCLUDE_DIR} has ${_tessera_nccl}. Set NCCL_INCLUDE_DIR and NCCL_LIBRARY.")
  endif()
endif()

# CMake learnt in 3.25.2 that nvcc speaks C++20.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
endif()
