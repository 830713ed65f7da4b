include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

# Installing needs no dependency, and gives every component.
run(${configure} -S "${ROOT}" -B tessera ${without_zlib} ${without_json} ${without_mpi} ${without_cuda}
    "-DCMAKE_INSTALL_PREFIX=${WORK}/installed")
run("${CMAKE_COMMAND}" --install tessera)
consume(in_place data "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DVERSION=${VERSION} -DCOMPONENTS=data)
consume(with_io io "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DCOMPONENTS=io)
if(WITH_MPI)
  run(${configure} -S "${consumer}" -B with_mpi "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DCOMPONENTS=mpi)
  run("${CMAKE_COMMAND}" --build with_mpi --target mpi)
  run("${WORK}/with_mpi/mpi")
endif()

file(RENAME "${WORK}/installed" "${WORK}/moved elsewhere")
set(moved "-DCMAKE_PREFIX_PATH=${WORK}/moved elsewhere")
consume(relocated core "${moved}" ${without_zlib} ${without_json} ${without_mpi} ${without_cuda})

set(again ${configure} -S "${consumer}" "${moved}")
run_to_failure("tessera::data needs zlib" ${again} -B no_zlib -DCOMPONENTS=data ${without_zlib})
run_to_failure("tessera::io needs nlohmann_json" ${again} -B no_json -DCOMPONENTS=io ${without_json})
run_to_failure("tessera::data needs libpng" ${again} -B no_png -DCOMPONENTS=data -DCMAKE_DISABLE_FIND_PACKAGE_PNG=ON)
run_to_failure("tessera::mpi needs MPI" ${again} -B no_mpi -DCOMPONENTS=mpi ${without_mpi})
run_to_failure("tessera::cuda needs the CUDA Toolkit" ${again} -B no_cuda -DCOMPONENTS=cuda ${without_cuda})
run_to_failure("Tessera has no component \"date\"" ${again} -B misspelt -DCOMPONENTS=date)
run_to_failure("compatible with requested version \"99\"" ${again} -B too_new -DVERSION=99)
