# Finds what tessera::text needs. If any of it is missing, `tessera_text_missing` is a sentence that says so.
set(tessera_text_missing "")

# Not every system has CMake packages for these two, so they are found by their files.
function(tessera_find_text_library name header library package)
  if(TARGET tessera_vendor::${name})
    return()
  endif()
  find_path(TESSERA_${name}_INCLUDE_DIR ${header})
  find_library(TESSERA_${name}_LIBRARY ${library})
  if(CMAKE_DISABLE_FIND_PACKAGE_${name} OR NOT TESSERA_${name}_INCLUDE_DIR OR NOT TESSERA_${name}_LIBRARY)
    set(tessera_text_missing "tessera::text needs ${name}, which was not found. Install it (Debian: ${package})." PARENT_SCOPE)
    return()
  endif()
  add_library(tessera_vendor::${name} UNKNOWN IMPORTED)
  set_target_properties(tessera_vendor::${name} PROPERTIES IMPORTED_LOCATION "${TESSERA_${name}_LIBRARY}"
                                                           INTERFACE_INCLUDE_DIRECTORIES "${TESSERA_${name}_INCLUDE_DIR}")
endfunction()
tessera_find_text_library(PCRE2 pcre2.h pcre2-8 libpcre2-dev)
tessera_find_text_library(utf8proc utf8proc.h utf8proc libutf8proc-dev)

find_package(nlohmann_json 3.8 QUIET)
if(NOT nlohmann_json_FOUND)
  set(tessera_text_missing "tessera::text needs nlohmann_json, which was not found. Install it (Debian: nlohmann-json3-dev).")
endif()
