# How Tessera's own tests and examples are built. None of this reaches a project that uses the library.
if(tessera_data_missing)
  message(FATAL_ERROR "${tessera_data_missing}")
endif()
find_package(nlohmann_json 3.8 REQUIRED)
if(TESSERA_BUILD_EXAMPLES)
  find_package(CLI11 REQUIRED)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# A newer compiler's new warning must not stop someone who only wants to run an example.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${TESSERA_BUILD_TESTS}>:-Werror>>")

set(TESSERA_TEST_TIMEOUT 300 CACHE STRING "Seconds after which a test fails")
option(TESSERA_TEST_UNITS "Merge test files into large units. Off: more work in all, but less after an edit" ON)
option(TESSERA_TEST_THOROUGH "Add the tests that are slow to build and seldom fail" OFF)
option(TESSERA_CUDA_FULL "As TESSERA_TEST_THOROUGH, and test Cuda's ops in every dtype" OFF)
if(TESSERA_CUDA_FULL)
  set(TESSERA_TEST_THOROUGH ON)
endif()

if(TESSERA_BUILD_TESTS)
  find_program(TESSERA_PYTHON python3 REQUIRED)
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=lld TESSERA_HAS_LLD)
  add_link_options($<$<BOOL:${TESSERA_HAS_LLD}>:-fuse-ld=lld>)
endif()

add_custom_target(programs)  # All that `tessera_join` is given.

# Builds `source` into `directory`, under the source's name, at `optimization` (at -O0 in a Debug build).
function(tessera_add_program target source directory optimization)
  cmake_path(GET source STEM name)
  cmake_path(ABSOLUTE_PATH source)
  add_executable(${target} "${source}")
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY "${directory}"
                                             TESSERA_SOURCE "${source}")
  target_compile_options(${target} PRIVATE $<$<NOT:$<CONFIG:Debug>>:${optimization}>)
  # The many programs of a test build share their kernels. Elsewhere, and in tests/packaging, they are header-only.
  target_link_libraries(${target} PRIVATE $<IF:$<BOOL:${TESSERA_BUILD_TESTS}>,tessera::kernels,tessera::tessera>)
endfunction()

# The remaining arguments are the test's command.
function(tessera_add_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT ${TESSERA_TEST_TIMEOUT})
endfunction()

include("${CMAKE_CURRENT_LIST_DIR}/joined-programs.cmake")
if(TESSERA_BUILD_CUDA)
  include("${CMAKE_CURRENT_LIST_DIR}/cuda-programs.cmake")
endif()
