# The installed package: headers, both libraries, and files for find_package and pkg-config.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/halftile)

install(TARGETS halftile halftile_static EXPORT halftile-targets)
install(DIRECTORY include/halftile TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

install(EXPORT halftile-targets NAMESPACE halftile:: DESTINATION ${package_folder})
write_basic_package_version_file(halftile-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/halftile-config.cmake "${PROJECT_BINARY_DIR}/halftile-config-version.cmake"
        DESTINATION ${package_folder})

# Paths are relative to the file, so that `cmake --install --prefix` and moving the package work.
file(RELATIVE_PATH headers_from_libraries "${CMAKE_INSTALL_FULL_LIBDIR}"
     "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/halftile.pc.in halftile.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/halftile.pc" DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
