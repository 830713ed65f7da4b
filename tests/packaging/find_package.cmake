include("${CMAKE_CURRENT_LIST_DIR}/steps.cmake")

install_tessera()
foreach(component data io text kernels)
  run(${configure} -S "${consumer}" -B in_place "-DCMAKE_PREFIX_PATH=${WORK}/installed" -DVERSION=${VERSION}
      -DCOMPONENTS=${component})
endforeach()

file(RENAME "${WORK}/installed" "${WORK}/moved elsewhere")
set(moved "-DCMAKE_PREFIX_PATH=${WORK}/moved elsewhere")
consume(relocated core "${moved}" ${without_zlib} ${without_json} ${without_mpi} ${without_cuda})

set(again ${configure} -S "${consumer}" "${moved}")
run_to_failure("tessera::data needs zlib" ${again} -B no_zlib -DCOMPONENTS=data ${without_zlib})
run_to_failure("tessera::io needs nlohmann_json" ${again} -B no_json -DCOMPONENTS=io ${without_json})
run_to_failure("tessera::text needs PCRE2" ${again} -B no_pcre2 -DCOMPONENTS=text ${without_pcre2})
run_to_failure("tessera::data needs libpng" ${again} -B no_png -DCOMPONENTS=data -DCMAKE_DISABLE_FIND_PACKAGE_PNG=ON)
run_to_failure("tessera::mpi needs MPI" ${again} -B no_mpi -DCOMPONENTS=mpi ${without_mpi})
run_to_failure("tessera::cuda needs CUDA 12.8 or later" ${again} -B no_cuda -DCOMPONENTS=cuda ${without_cuda})
run_to_failure("Tessera has no component \"date\"" ${again} -B misspelt -DCOMPONENTS=date)
run_to_failure("compatible with requested version \"99\"" ${again} -B too_new -DVERSION=99)
