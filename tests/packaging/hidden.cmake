include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

# A program and a library that both hide their symbols share one run time.
run(${configure} -S "${consumer}" -B build "-DSOURCE_FOLDER=${ROOT}" -DCOMPONENTS=hidden ${without_zlib} ${without_mpi}
    ${without_cuda} -DCMAKE_CXX_VISIBILITY_PRESET=hidden -DCMAKE_VISIBILITY_INLINES_HIDDEN=ON)
run("${CMAKE_COMMAND}" --build build --target host extension sealed --parallel 1)
run("${WORK}/build/host" "${WORK}/build/libextension.so")
run_to_failure("with a run time of its own" "${WORK}/build/host" "${WORK}/build/libsealed.so")
