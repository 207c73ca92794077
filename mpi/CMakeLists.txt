include(CMakePackageConfigHelpers)
find_package(MPI 3 REQUIRED COMPONENTS C)

add_library(halftile_mpi SHARED src/agreement.c src/fold.c src/group.c src/problem.c src/reduce.c
                                src/replicated.c src/ring.c src/slices.c src/tensors.c)
add_library(halftile::mpi ALIAS halftile_mpi)
target_include_directories(halftile_mpi PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(halftile_mpi PUBLIC halftile::halftile MPI::MPI_C)
set_target_properties(halftile_mpi PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 EXPORT_NAME mpi
                                              INSTALL_RPATH $ORIGIN)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/halftile_mpi)
configure_file(halftile_mpi.pc.in halftile_mpi.pc @ONLY)
write_basic_package_version_file(halftile_mpi-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS halftile_mpi EXPORT halftile_mpi-targets)
install(EXPORT halftile_mpi-targets NAMESPACE halftile:: DESTINATION ${package_folder})
install(FILES halftile_mpi-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/halftile_mpi-config-version.cmake
        DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/halftile_mpi.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(DIRECTORY include/ TYPE INCLUDE)

add_executable(mpi_example example.c)
add_executable(mpi_bench bench/main.c bench/estimate.c)
add_executable(mpi_tests tests/harness.c tests/attention.c tests/costs.c tests/errors.c
                         tests/reduce.c)
foreach(program mpi_example mpi_bench mpi_tests)
  target_compile_definitions(${program} PRIVATE _DEFAULT_SOURCE)
  target_link_libraries(${program} PRIVATE halftile::mpi m)
endforeach()

enable_testing()
foreach(ranks 1 2 3 4)
  add_test(NAME mpi_${ranks}_ranks
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run-local ${ranks} $<TARGET_FILE:mpi_tests>)
endforeach()
add_test(NAME mpi_package
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/tests/package/check ${PROJECT_BINARY_DIR})
