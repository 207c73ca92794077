# Defines halftile::halftile (shared) and halftile::static.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
include("${CMAKE_CURRENT_LIST_DIR}/halftile-targets.cmake")
