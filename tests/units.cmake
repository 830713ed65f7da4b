# Test files are built in a few large units, which parse the headers and instantiate the library once for many files.
# So each file keeps everything in a namespace of its own: ops/unary_test.cpp in tessera::test::ops_unary.
add_custom_target(units)

# Moves the entries of `sources` that match `pattern` to `taken`.
macro(take_sources taken pattern)
  set(${taken} ${sources})
  list(FILTER ${taken} INCLUDE REGEX "${pattern}")
  list(FILTER sources EXCLUDE REGEX "${pattern}")
endmacro()

set(unit_folder "${CMAKE_CURRENT_BINARY_DIR}/units")

# Writes a unit that includes the remaining arguments after `unit_prologue`, or else one for each. Sets `units` to their
# names, which start with `prefix`, and `files_of_<unit>` to each one's tests, such as ops/unary.
function(write_units prefix name)
  set(units "")
  set(unit ${prefix}${name})
  foreach(source IN LISTS ARGN)
    string(REGEX REPLACE "_test\\.cpp$" "" file "${source}")
    if(NOT TESSERA_TEST_UNITS)
      string(REPLACE "/" "_" unit "${prefix}${file}")
    endif()
    if(NOT unit IN_LIST units)
      list(APPEND units ${unit})
      set(files_of_${unit} "")
    endif()
    list(APPEND files_of_${unit} ${file})
    string(APPEND text_of_${unit} "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  endforeach()
  foreach(unit IN LISTS units)
    file(CONFIGURE OUTPUT "${unit_folder}/${unit}.cpp" CONTENT "${unit_prologue}${text_of_${unit}}")
    set(files_of_${unit} ${files_of_${unit}} PARENT_SCOPE)
  endforeach()
  set(units ${units} PARENT_SCOPE)
endfunction()

# The test `name` runs the cases of one file of `program`, and fails if there are none.
function(add_file_test name program file)
  tessera_add_test(${name} ${program} --no-colors "--source-file=*/${file}_test.cpp" ${ARGN})
  set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 " LABELS unit)
endfunction()

# Builds the remaining arguments for `Cpu`. ops/unary_test.cpp becomes the test ops/unary, of `program_of_ops/unary`.
function(add_cpu_unit name optimization)
  write_units("" ${name} ${ARGN})
  foreach(unit IN LISTS units)
    tessera_add_program(test_${unit} "${unit_folder}/${unit}.cpp" "${CMAKE_CURRENT_BINARY_DIR}/cpu" ${optimization})
    target_link_libraries(test_${unit} PRIVATE test_main)
    add_dependencies(units test_${unit})
    foreach(file IN LISTS files_of_${unit})
      add_file_test(${file} test_${unit} ${file})
      set(program_of_${file} test_${unit} PARENT_SCOPE)
    endforeach()
  endforeach()
endfunction()
