include(CMakeFindDependencyMacro)
find_dependency(halftile HINTS "${CMAKE_CURRENT_LIST_DIR}/../halftile")
find_dependency(MPI COMPONENTS C)
include("${CMAKE_CURRENT_LIST_DIR}/halftile_mpi-targets.cmake")
