# Misuse must fail to compile, with its sentence as the first error and under 30 lines in all. Each file here holds
# cases of the form
#
#     #if CASE == 3  // expect: the sentence
#     ...
#     #endif
#
# and each case is a test for each compiler. Case 0 is the file without any, which must compile.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
add_custom_target(rejections ALL)

# clang keeps instantiations in its precompiled header, which makes a case several times as quick as with g++.
if(NOT TESSERA_TEST_THOROUGH)
  list(GET compilers -1 compilers)
  list(GET compiler_ids -1 compiler_ids)
endif()
set(prelude_flags_clang -fpch-instantiate-templates)

foreach(compiler id IN ZIP_LISTS compilers compiler_ids)
  string(TOLOWER ${id} id)

  # Given `-include x.hpp`, both compilers load x.hpp.gch instead.
  set(prelude "${CMAKE_CURRENT_BINARY_DIR}/${id}/prelude.hpp")
  file(CONFIGURE OUTPUT "${prelude}" CONTENT "#include <tessera/tessera.hpp>\n")
  add_custom_command(
    OUTPUT "${prelude}.gch"
    COMMAND "${compiler}" -std=c++20 "-I${PROJECT_SOURCE_DIR}/include" ${prelude_flags_${id}}
            -x c++-header "${prelude}" -o "${prelude}.gch" -MD -MF "${prelude}.d"
    DEPENDS "${prelude}"
    DEPFILE "${prelude}.d"
    COMMENT "Precompiling tessera.hpp for the rejection tests (${id})"
    VERBATIM)
  add_custom_target(rejections_${id} DEPENDS "${prelude}.gch")
  add_dependencies(rejections rejections_${id})

  set(check "${CMAKE_COMMAND}" "-DCOMPILER=${compiler}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DPRELUDE=${prelude}")
  set(script -P "${CMAKE_CURRENT_SOURCE_DIR}/harness/check.cmake")

  foreach(source IN LISTS sources)
    cmake_path(GET source STEM name)
    file(READ "${source}" text)
    string(REGEX MATCHALL "CASE *== *[0-9]+" cases "${text}")
    list(TRANSFORM cases REPLACE "[^0-9]" "")
    foreach(case 0 ${cases})
      tessera_add_test(rejections/${name}/${case}/${id} ${check} "-DSOURCE=${source}" -DCASE=${case} ${script})
    endforeach()
  endforeach()

  # The harness itself must object to each of these.
  set(case 0)
  foreach(objection "Case 1 compiled" "The first error of case 2" "The first error of case 3" "Case 4 has no"
                    "Case 5 prints")
    math(EXPR case "${case} + 1")
    set(test rejections/harness/${case}/${id})
    tessera_add_test(${test} ${check} "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/harness/faulty.cpp" -DCASE=${case} ${script})
    set_tests_properties(${test} PROPERTIES PASS_REGULAR_EXPRESSION "CMake Error[^\n]*\n *${objection}")
  endforeach()
endforeach()
