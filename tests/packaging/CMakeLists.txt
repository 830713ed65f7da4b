# Outside projects, which take Tessera in each of the ways that the README offers.
set(ways find_package)
if(TESSERA_TEST_THOROUGH)
  list(APPEND ways components add_subdirectory fetch_content hidden)
else()
  set(compilers "${CMAKE_CXX_COMPILER}")
endif()

foreach(way IN LISTS ways)
  tessera_add_test(
    packaging/${way} "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/${way}"
    "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DGENERATOR=${CMAKE_GENERATOR}" -DVERSION=${PROJECT_VERSION}
    -DWITH_MPI=${MPI_CXX_FOUND} -DWITH_WEBP=$<TARGET_EXISTS:tessera_webp>
    -P "${CMAKE_CURRENT_SOURCE_DIR}/${way}.cmake")
endforeach()

if(TESSERA_BUILD_CUDA)
  list(GET TESSERA_CUDA_ARCHITECTURES 0 architecture)
  tessera_add_test(
    packaging/cuda "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/cuda"
    "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DGENERATOR=${CMAKE_GENERATOR}" "-DNVCC=${CMAKE_CUDA_COMPILER}"
    -DARCHITECTURE=${architecture} -P "${CMAKE_CURRENT_SOURCE_DIR}/cuda.cmake")
endif()

foreach(compiler IN LISTS compilers)
  cmake_path(GET compiler FILENAME name)
  tessera_add_test(
    packaging/plain/${name} "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}"
    "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/plain_${name}" "-DCOMPILER=${compiler}" -P "${CMAKE_CURRENT_SOURCE_DIR}/plain.cmake")
endforeach()
