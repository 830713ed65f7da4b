find_package(doctest REQUIRED)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_main OBJECT ${support})
target_compile_options(test_main PRIVATE $<$<NOT:$<CONFIG:Debug>>:-Og>)
target_include_directories(test_main PUBLIC .)
target_compile_definitions(test_main PUBLIC "TESSERA_TEST_DIR=\"${CMAKE_CURRENT_SOURCE_DIR}\""
                                            DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC doctest::doctest tessera::data)

# ops/matmul_test.cpp is the target ops_matmul_test and the test ops/matmul.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *_test.cpp)
list(FILTER sources EXCLUDE REGEX "^cuda/")
foreach(source IN LISTS sources)
  string(REGEX REPLACE "_test\\.cpp$" "" name "${source}")
  string(REPLACE "/" "_" target "${name}_test")
  cmake_path(GET source PARENT_PATH layer)
  # Kernels are tested as users build them. Elsewhere -Og compiles nearly as fast as -O0, and runs far faster.
  if(layer MATCHES "^device")
    set(optimization -O2)
  else()
    set(optimization -Og)
  endif()
  tessera_add_program(${target} "${source}" "${CMAKE_CURRENT_BINARY_DIR}/${layer}" ${optimization})
  target_link_libraries(${target} PRIVATE test_main)
  tessera_add_test(${name} ${target})
endforeach()

# Whole programs that fix the public names.
file(GLOB samples CONFIGURE_DEPENDS samples/*.cpp)
foreach(source IN LISTS samples)
  cmake_path(GET source STEM name)
  tessera_add_program(sample_${name} "${source}" "${CMAKE_CURRENT_BINARY_DIR}/samples" -O2)
  tessera_add_test(samples/${name} sample_${name})
endforeach()

find_program(TESSERA_CLANG clang++-19 DOC "A second compiler for the rejection and packaging tests")
set(compilers "${CMAKE_CXX_COMPILER}")
set(compiler_ids ${CMAKE_CXX_COMPILER_ID})
if(TESSERA_CLANG AND NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  list(APPEND compilers "${TESSERA_CLANG}")
  list(APPEND compiler_ids Clang)
endif()

add_subdirectory(comm)
add_subdirectory(docs)
add_subdirectory(rejections)
add_subdirectory(packaging)
