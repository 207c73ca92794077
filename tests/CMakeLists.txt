# Each c/test_*.c is one program and one CTest test. Most see only the public headers.

file(GLOB support_sources CONFIGURE_DEPENDS c/support/*.c)
add_library(halftile_test_support STATIC ${support_sources})
target_include_directories(halftile_test_support PUBLIC c PRIVATE ../src)
target_compile_definitions(halftile_test_support PUBLIC _GNU_SOURCE=)
target_link_libraries(halftile_test_support PUBLIC halftile::halftile cmocka m pthread)
# The float64 references are most of the suite's time, and are not what sanitizers are here for.
target_compile_options(halftile_test_support PRIVATE -O3 -fno-sanitize=all)
if(CMAKE_CROSSCOMPILING_EMULATOR)
  target_compile_definitions(halftile_test_support PRIVATE HT_EMULATED)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS c/test_*.c)
foreach(source IN LISTS test_sources)
  cmake_path(GET source STEM program)
  add_executable(${program} ${source})
  target_link_libraries(${program} PRIVATE halftile_test_support)
  add_test(NAME ${program} COMMAND ${program})
endforeach()

# Too large for emulators and sanitizers, so it is not named or listed as a test.
add_executable(huge c/huge.c)
target_link_libraries(huge PRIVATE halftile_test_support)

target_sources(test_ipu_vectors PRIVATE ../examples/common/safetensors.c)
target_include_directories(test_ipu_vectors PRIVATE ../examples/common)
target_compile_definitions(test_ipu_vectors PRIVATE VECTORS="${CMAKE_CURRENT_SOURCE_DIR}/vectors")
target_link_libraries(test_ipu_vectors PRIVATE jansson)

# A test cannot set a quota or a topology, so their readers are compiled in and given made-up files.
target_sources(test_cpu_quota PRIVATE ../src/core/cpu_count.c ../src/core/openmp_places.c)
target_include_directories(test_cpu_quota PRIVATE ../src)

target_sources(test_grid PRIVATE ../src/core/grid.c)
target_include_directories(test_grid PRIVATE ../src)

# With a copy of the library linked in, its calls of pthread_create can be made to fail.
get_property(objects GLOBAL PROPERTY halftile_objects)
target_sources(test_allocator PRIVATE ${objects})
target_link_options(test_allocator PRIVATE LINKER:--wrap=pthread_create)

add_subdirectory(fuzz)
add_subdirectory(simd)
