# Whole programs instantiate much the same templates, so a test build compiles them as one source.

# Gives the target `joined` the source `unit`, which holds the programs that are the remaining arguments, and all that
# they need to compile. Each names its own source in the property TESSERA_SOURCE.
function(tessera_join_sources joined unit)
  foreach(program IN LISTS ARGN)
    get_target_property(source ${program} TESSERA_SOURCE)
    list(APPEND sources "${source}")
    list(APPEND arguments "${program}=${source}")
    get_target_property(libraries ${program} LINK_LIBRARIES)
    target_link_libraries(${joined} PRIVATE ${libraries})
    foreach(property COMPILE_DEFINITIONS INCLUDE_DIRECTORIES)
      get_property(values TARGET ${program} PROPERTY ${property})
      set_property(TARGET ${joined} APPEND PROPERTY ${property} ${values})
    endforeach()
  endforeach()
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/join_programs.py")
  add_custom_command(OUTPUT "${unit}" COMMAND "${TESSERA_PYTHON}" "${script}" "${unit}" ${arguments}
                     DEPENDS "${script}" ${sources} VERBATIM)
  target_sources(${joined} PRIVATE "${unit}")
endfunction()

# Lets the program `target` be compiled with the others. It must not open `namespace tessera` or define macros.
function(tessera_join target)
  add_dependencies(programs ${target})
  set_property(GLOBAL APPEND PROPERTY tessera_joined ${target})
endfunction()

# Call it after every `tessera_join`. Each program stays an executable, whose `main` calls into the joined object.
function(tessera_build_joined)
  if(NOT TESSERA_TEST_UNITS OR TESSERA_TEST_THOROUGH)
    return()
  endif()
  get_property(programs GLOBAL PROPERTY tessera_joined)
  set(folder "${PROJECT_BINARY_DIR}/joined")
  add_library(joined_programs OBJECT)
  target_compile_options(joined_programs PRIVATE $<$<NOT:$<CONFIG:Debug>>:-Og>)
  tessera_join_sources(joined_programs "${folder}/programs.cpp" ${programs})
  foreach(program IN LISTS programs)
    file(CONFIGURE OUTPUT "${folder}/${program}.cpp" CONTENT
         "int run_${program}(int, char**);\nint main(int argc, char** argv) { return run_${program}(argc, argv); }\n")
    set_target_properties(${program} PROPERTIES SOURCES "${folder}/${program}.cpp")
    target_link_libraries(${program} PRIVATE joined_programs)
  endforeach()
endfunction()
