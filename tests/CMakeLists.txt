find_package(doctest REQUIRED)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_main OBJECT ${support})
set_target_properties(test_main PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(test_main PRIVATE $<$<NOT:$<CONFIG:Debug>>:-Og>)
target_include_directories(test_main PUBLIC .)
target_compile_definitions(test_main PUBLIC "TESSERA_TEST_DIR=\"${CMAKE_CURRENT_SOURCE_DIR}\""
                                            DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC doctest::doctest tessera::data tessera::io)

include(units.cmake)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *_test.cpp)
take_sources(cuda_sources "^cuda/")
take_sources(op_sources "^ops/")
take_sources(network_sources "^(tensor|nn|optim|models)/|^comm/collectives")
take_sources(kernel_sources "^device/")
take_sources(launch_sources "^comm/launch")

# Kernels are tested as users build them. Elsewhere -Og compiles nearly as fast as -O0, and runs far faster.
add_cpu_unit(ops -Og ${op_sources})
add_cpu_unit(networks -Og ${network_sources})
add_cpu_unit(kernels -O2 ${kernel_sources})
add_cpu_unit(without_mpi -O0 ${launch_sources})  # The other units may link MPI.
add_cpu_unit(rest -Og ${sources})

# Whole programs that fix the public names.
file(GLOB samples CONFIGURE_DEPENDS samples/*.cpp)
foreach(source IN LISTS samples)
  cmake_path(GET source STEM name)
  tessera_add_program(sample_${name} "${source}" "${CMAKE_CURRENT_BINARY_DIR}/samples" -O2)
  if(NOT name STREQUAL "evaluate")
    tessera_add_test(samples/${name} sample_${name})
  endif()
endforeach()
find_program(TESSERA_PYTHON python3 REQUIRED)
target_link_libraries(sample_evaluate PRIVATE tessera::data tessera::io)
tessera_add_test(samples/evaluate "${TESSERA_PYTHON}" "${CMAKE_CURRENT_SOURCE_DIR}/samples/evaluate.py"
                 $<TARGET_FILE:sample_evaluate>)

find_program(TESSERA_CLANG clang++-19 DOC "A second compiler for the rejection and packaging tests")
set(compilers "${CMAKE_CXX_COMPILER}")
set(compiler_ids ${CMAKE_CXX_COMPILER_ID})
if(TESSERA_CLANG AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  list(APPEND compilers "${TESSERA_CLANG}")
  list(APPEND compiler_ids Clang)
endif()

if(TESSERA_BUILD_CUDA)
  add_subdirectory(cuda)
else()
  message(WARNING "The tests of Cuda are left out: TESSERA_BUILD_CUDA is off. ${tessera_cuda_missing}")
endif()
add_subdirectory(comm)
add_subdirectory(docs)
add_subdirectory(rejections)
add_subdirectory(packaging)
