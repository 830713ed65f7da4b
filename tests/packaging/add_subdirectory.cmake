include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

consume(core core "-DSOURCE_FOLDER=${ROOT}" ${without_zlib} ${without_cuda})
consume(data data "-DSOURCE_FOLDER=${ROOT}" -DCOMPONENTS=data)
run_to_failure("ZLIB::ZLIB" ${configure} -S "${consumer}" -B no_zlib "-DSOURCE_FOLDER=${ROOT}" -DCOMPONENTS=data
               ${without_zlib})
