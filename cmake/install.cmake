# Installs the headers and a relocatable package for find_package(tessera).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir "${CMAKE_INSTALL_DATADIR}/cmake/tessera")

install(DIRECTORY include/tessera DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES LICENSE DESTINATION "${CMAKE_INSTALL_DATADIR}/doc/tessera")

# Each component is an export of its own, so that its dependencies are needed only by those who use it.
install(TARGETS tessera EXPORT tessera-targets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS tessera_data EXPORT tessera-data-targets)
install(TARGETS tessera_io EXPORT tessera-io-targets)
install(TARGETS tessera_text EXPORT tessera-text-targets)
install(TARGETS tessera_mpi EXPORT tessera-mpi-targets)
install(TARGETS tessera_cuda EXPORT tessera-cuda-targets)
install(EXPORT tessera-targets NAMESPACE tessera:: DESTINATION "${package_dir}")
install(EXPORT tessera-data-targets NAMESPACE tessera:: DESTINATION "${package_dir}")
install(EXPORT tessera-io-targets NAMESPACE tessera:: DESTINATION "${package_dir}")
install(EXPORT tessera-text-targets NAMESPACE tessera:: DESTINATION "${package_dir}")
install(EXPORT tessera-mpi-targets NAMESPACE tessera:: DESTINATION "${package_dir}")
install(EXPORT tessera-cuda-targets NAMESPACE tessera:: DESTINATION "${package_dir}")

# Before 1.0, a minor version may break its callers.
write_basic_package_version_file(tessera-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
install(FILES cmake/tessera-config.cmake cmake/tessera-cuda-libraries.cmake cmake/tessera-data-libraries.cmake
              cmake/tessera-kernels.cmake cmake/tessera-kernels.cpp cmake/tessera-webp.cpp
              cmake/tessera-cudnn-attention.cpp cmake/tessera-text-libraries.cmake
              "${PROJECT_BINARY_DIR}/tessera-config-version.cmake"
        DESTINATION "${package_dir}")
