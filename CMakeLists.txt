cmake_minimum_required(VERSION 3.21)
project(tessera VERSION 0.1.0 DESCRIPTION "Neural networks across ranks, with layouts as types" LANGUAGES CXX)

option(TESSERA_BUILD_TESTS "Build the tests (needs doctest, and what tessera::data does)" OFF)
option(TESSERA_BUILD_EXAMPLES "Build the examples and benchmarks (needs CLI11, and what tessera::data does)" OFF)
option(TESSERA_INSTALL "Add the install rules" ${PROJECT_IS_TOP_LEVEL})

find_package(Threads REQUIRED)
add_library(tessera INTERFACE)
add_library(tessera::tessera ALIAS tessera)
target_compile_features(tessera INTERFACE cxx_std_20)
target_include_directories(tessera INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(tessera INTERFACE Threads::Threads)
# A program shares its run time with the libraries that it opens later. See core/process_wide.hpp.
set(is_linux_program "$<AND:$<PLATFORM_ID:Linux>,$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>>")
target_link_options(tessera INTERFACE "$<${is_linux_program}:$<HOST_LINK:LINKER:--export-dynamic-symbol=*tessera_0_2*>>")

include(cmake/tessera-kernels.cmake)

# Without its libraries a target still exists and installs; only a program that links it fails to configure.
include(cmake/tessera-data-libraries.cmake)
if(tessera_data_missing)
  message(STATUS "${tessera_data_missing} tessera::tessera does not need it.")
endif()
add_library(tessera_data INTERFACE)
add_library(tessera::data ALIAS tessera_data)
set_target_properties(tessera_data PROPERTIES EXPORT_NAME data)
target_link_libraries(tessera_data INTERFACE tessera::tessera ZLIB::ZLIB JPEG::JPEG PNG::PNG)
tessera_link_webp(tessera_data)
if(NOT TARGET tessera_webp)
  message(STATUS "libwebp (Debian: libwebp-dev) was not found, so tessera::data will refuse WebP files.")
endif()

find_package(nlohmann_json 3.8 QUIET)
if(NOT nlohmann_json_FOUND)
  message(STATUS "tessera::io needs nlohmann_json (Debian: nlohmann-json3-dev), which was not found. "
                 "tessera::tessera does not.")
endif()
add_library(tessera_io INTERFACE)
add_library(tessera::io ALIAS tessera_io)
set_target_properties(tessera_io PROPERTIES EXPORT_NAME io)
target_link_libraries(tessera_io INTERFACE tessera::tessera nlohmann_json::nlohmann_json)

find_package(MPI QUIET COMPONENTS CXX)
if(NOT MPI_CXX_FOUND)
  message(STATUS "tessera::mpi needs MPI (Debian: libopenmpi-dev), which was not found. tessera::tessera does not.")
endif()
add_library(tessera_mpi INTERFACE)
add_library(tessera::mpi ALIAS tessera_mpi)
set_target_properties(tessera_mpi PROPERTIES EXPORT_NAME mpi)
target_link_libraries(tessera_mpi INTERFACE tessera::tessera MPI::MPI_CXX)

include(cmake/tessera-cuda-libraries.cmake)
if(tessera_cuda_missing)
  message(STATUS "${tessera_cuda_missing} tessera::tessera does not need it.")
endif()
add_library(tessera_cuda INTERFACE)
add_library(tessera::cuda ALIAS tessera_cuda)
set_target_properties(tessera_cuda PROPERTIES EXPORT_NAME cuda)
# Thrust's kernels name no least occupancy, and ptxas then spills a few registers to fit one more block.
target_compile_options(tessera_cuda INTERFACE
                       "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--minnctapersm=1>")
target_link_libraries(tessera_cuda INTERFACE tessera::tessera CUDA::cublas CUDA::cublasLt tessera_vendor::cudnn
                                             tessera_vendor::nccl)
tessera_link_cudnn_attention(tessera_cuda)
if(NOT tessera_cuda_missing AND NOT TARGET tessera_cudnn_attention)
  message(STATUS "NVIDIA's cuDNN front end (PyPI: nvidia-cudnn-frontend) was not found, so 16-bit attention will not "
                 "use the tensor cores. Add its folder to CMAKE_PREFIX_PATH.")
endif()

if(TESSERA_BUILD_TESTS AND NOT tessera_cuda_missing)
  set(cuda_by_default ON)
endif()
option(TESSERA_BUILD_CUDA "Build the tests and examples for Cuda too (needs what tessera::cuda does)" ${cuda_by_default})

if(TESSERA_INSTALL)
  include(cmake/install.cmake)
endif()

if(TESSERA_BUILD_TESTS OR TESSERA_BUILD_EXAMPLES)
  include(cmake/programs.cmake)
endif()
if(TESSERA_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TESSERA_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
