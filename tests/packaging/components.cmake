include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

install_tessera()
consume(in_place data "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DVERSION=${VERSION} -DCOMPONENTS=data)
if(WITH_WEBP)
  run("${WORK}/in_place/data" "${webp_photo}")
endif()
consume(in_place data -DCMAKE_DISABLE_FIND_PACKAGE_WebP=ON)
run_to_failure("built without libwebp" "${WORK}/in_place/data" "${webp_photo}")
consume(with_io io "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DCOMPONENTS=io)
consume(with_text text "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DCOMPONENTS=text)
run("${WORK}/with_text/text" "${ROOT}/tests/text/tokenizers/qwen2")
if(WITH_MPI)
  run(${configure} -S "${consumer}" -B with_mpi "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DCOMPONENTS=mpi)
  run("${CMAKE_COMMAND}" --build with_mpi --target mpi)
  run("${WORK}/with_mpi/mpi")
endif()

file(RENAME "${WORK}/installed" "${WORK}/moved elsewhere")
set(moved "-DCMAKE_PREFIX_PATH=${WORK}/moved elsewhere")

# In a Debug build the kernels are optimised, and a file that links them compiles none.
run(${configure} -S "${consumer}" -B debug "${moved}" -DCOMPONENTS=kernels -DCMAKE_BUILD_TYPE=Debug
    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON)
run("${CMAKE_COMMAND}" --build debug --target kernels --parallel 1)
run("${WORK}/debug/kernels")
file(STRINGS "${WORK}/debug/compile_commands.json" optimised REGEX " -O2 ")
execute_process(COMMAND nm --demangle "${WORK}/debug/CMakeFiles/kernels.dir/kernels/with.cpp.o" OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
if(NOT optimised MATCHES "^[^;]*tessera-kernels[^;]*$" OR symbols MATCHES "tiled::" OR NOT symbols MATCHES " U [^\n]*Gemm<")
  message(FATAL_ERROR "Wanted the kernels in tessera::kernels alone, and only that at -O2: ${optimised}")
endif()
