include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

consume(core core "-DSOURCE_FOLDER=${ROOT}" ${without_zlib} ${without_pcre2} ${without_cuda})
run("${CMAKE_COMMAND}" --build core)
file(GLOB_RECURSE archives "${WORK}/core/*.a")
if(archives)
  message(FATAL_ERROR "Nothing links ${archives}, yet it was built.")
endif()
run(${configure} -S "${consumer}" -B kernels "-DSOURCE_FOLDER=${ROOT}" -DCOMPONENTS=kernels ${without_mpi} ${without_cuda})
consume(text text "-DSOURCE_FOLDER=${ROOT}" -DCOMPONENTS=text ${without_zlib} ${without_mpi} ${without_cuda})

consume(data data "-DSOURCE_FOLDER=${ROOT}" -DCOMPONENTS=data)
if(WITH_WEBP)
  run("${WORK}/data/data" "${webp_photo}")
endif()
run_to_failure("ZLIB::ZLIB" ${configure} -S "${consumer}" -B no_zlib "-DSOURCE_FOLDER=${ROOT}" -DCOMPONENTS=data
               ${without_zlib})
