# Installs the library, its headers, and the files that find_package(opsmith) reads.

include(CMakePackageConfigHelpers)
set(config_directory ${CMAKE_INSTALL_LIBDIR}/cmake/opsmith)

install(TARGETS opsmith opsmith_blas EXPORT opsmith-targets)
install(DIRECTORY include/opsmith TYPE INCLUDE)
install(EXPORT opsmith-targets NAMESPACE opsmith:: DESTINATION ${config_directory})
write_basic_package_version_file(opsmith-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/opsmith-config.cmake ${PROJECT_BINARY_DIR}/opsmith-config-version.cmake
  DESTINATION ${config_directory})
