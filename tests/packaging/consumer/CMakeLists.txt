# A user's project. It takes Tessera from SOURCE_FOLDER, from GIT_URL, or else from an install.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)
enable_testing()

if(SOURCE_FOLDER)
  add_subdirectory("${SOURCE_FOLDER}" tessera)
elseif(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(tessera GIT_REPOSITORY "${GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(tessera)
else()
  find_package(tessera ${VERSION} REQUIRED COMPONENTS ${COMPONENTS})
endif()

add_executable(core core.cpp)
target_link_libraries(core PRIVATE tessera::tessera)

if(COMPONENTS STREQUAL "mpi")
  add_executable(mpi mpi.cpp)
  target_link_libraries(mpi PRIVATE tessera::mpi)
endif()

if(COMPONENTS STREQUAL "data")
  add_executable(data data.cpp)
  target_link_libraries(data PRIVATE tessera::data)
endif()

if(COMPONENTS STREQUAL "io")
  add_executable(io io.cpp)
  target_link_libraries(io PRIVATE tessera::io)
endif()
