# The manual's programs run on 1 to 4 ranks, and each rank must print what the .expected file says.
file(GLOB programs CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/examples/manual/*.cpp")
foreach(source IN LISTS programs)
  cmake_path(GET source STEM name)
  cmake_path(REPLACE_EXTENSION source .expected OUTPUT_VARIABLE expected)
  tessera_add_program(manual_${name} "${source}" "${CMAKE_CURRENT_BINARY_DIR}" -Og)
  tessera_join(manual_${name})
  tessera_add_test(docs/${name} "${CMAKE_COMMAND}" "-DPROGRAM=$<TARGET_FILE:manual_${name}>" "-DEXPECTED=${expected}" -P
                   "${CMAKE_CURRENT_SOURCE_DIR}/expect_output.cmake")
endforeach()
target_link_libraries(manual_data PRIVATE tessera::data)
target_link_libraries(manual_text PRIVATE tessera::data tessera::text)
target_compile_definitions(manual_text PRIVATE "TESSERA_TEST_DIR=\"${PROJECT_SOURCE_DIR}/tests\"")

tessera_add_test(docs/snippets "${TESSERA_PYTHON}" "${CMAKE_CURRENT_SOURCE_DIR}/snippets.py")
tessera_add_test(docs/figures "${TESSERA_PYTHON}" "${CMAKE_CURRENT_SOURCE_DIR}/figures.py")

tessera_add_program(print_signatures "${CMAKE_CURRENT_SOURCE_DIR}/signatures.cpp" "${CMAKE_CURRENT_BINARY_DIR}" -O0)
add_dependencies(programs print_signatures)
tessera_add_test(docs/signatures "${TESSERA_PYTHON}" "${CMAKE_CURRENT_SOURCE_DIR}/signatures.py"
                 $<TARGET_FILE:print_signatures>)
