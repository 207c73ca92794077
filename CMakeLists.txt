cmake_minimum_required(VERSION 3.20)

file(STRINGS include/halftile/base.h version_line REGEX "define HT_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(halftile VERSION ${version} LANGUAGES C
        DESCRIPTION "Low-precision neural-network kernels")

option(HALFTILE_WERROR "Treat warnings as errors" OFF)
option(HALFTILE_TESTS "Build the C tests" OFF)
option(HALFTILE_EXAMPLES "Build the examples" OFF)
option(HALFTILE_BENCH "Build the C benchmark" OFF)
option(HALFTILE_MPI "Build halftile_mpi" OFF)
set(HALFTILE_GGML "" CACHE PATH "Build the ggml back end, for the ggml whose source is here")
option(HALFTILE_PYTHON "Build the Python extension, and install nothing else" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla
                    -ffp-contract=off $<$<BOOL:${HALFTILE_WERROR}>:-Werror>)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

# Compiles part of the library. Inner loops need inlining, so every build type optimises; past -O2
# the compilers only unswitch and unroll what the kernels have already laid out.
function(halftile_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE include src "${PROJECT_BINARY_DIR}/src")
  target_compile_options(${name} PRIVATE -O2 -fno-math-errno)
  # Else gcc would not inline an exported function, such as an operation's defaults.
  target_compile_options(${name} PRIVATE $<$<C_COMPILER_ID:GNU>:-fno-semantic-interposition>)
  if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    # gcc would fill and copy small structs with `rep` instructions, which are slow to start.
    target_compile_options(${name} PRIVATE -mstringop-strategy=libcall)
  endif()
  set_property(GLOBAL APPEND PROPERTY halftile_objects $<TARGET_OBJECTS:${name}>)
endfunction()

file(GLOB common_sources CONFIGURE_DEPENDS src/*.c src/*/*.c)
halftile_add_objects(halftile_common ${common_sources})
include(cmake/targets.cmake)

get_property(objects GLOBAL PROPERTY halftile_objects)
add_library(halftile SHARED ${objects})
add_library(halftile_static STATIC ${objects})
add_library(halftile::halftile ALIAS halftile)
add_library(halftile::static ALIAS halftile_static)
foreach(library halftile halftile_static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
endforeach()
set_target_properties(halftile PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 1)
set_target_properties(halftile_static PROPERTIES OUTPUT_NAME halftile EXPORT_NAME static)
if(NOT APPLE)
  # The default context's threads outlive a dlclose, so their code must too.
  target_link_options(halftile PRIVATE LINKER:-z,nodelete)
endif()

if(NOT HALFTILE_PYTHON)
  include(cmake/install.cmake OPTIONAL)
endif()
if(HALFTILE_TESTS)
  enable_testing()
endif()
foreach(part examples tests bench mpi ggml python)
  string(TOUPPER ${part} option)
  if(HALFTILE_${option})
    add_subdirectory(${part})
  endif()
endforeach()
