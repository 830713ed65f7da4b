# tessera::kernels: the tuned CPU kernels, compiled once and optimised. An installed copy defines it too, so that it is
# always built with the compiler and flags of the project that links it, and not at all if none does.
if(NOT TARGET tessera::kernels)
  add_library(tessera_kernels STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/tessera-kernels.cpp")
  add_library(tessera::kernels ALIAS tessera_kernels)
  set_target_properties(tessera_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Line numbers only: tracking the variables of unrolled kernels is slow, and a debugger can show few of them.
  target_compile_options(tessera_kernels PRIVATE -O2 -fno-fast-math "$<$<CONFIG:Debug,RelWithDebInfo>:-g1>")
  target_compile_definitions(tessera_kernels INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:TESSERA_KERNELS_LINKED>")
  target_link_libraries(tessera_kernels PUBLIC tessera::tessera)
endif()
