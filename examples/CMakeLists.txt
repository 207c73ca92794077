find_package(PkgConfig REQUIRED)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

add_library(example_support STATIC common/support.c common/safetensors.c)
target_include_directories(example_support PUBLIC common)
target_compile_definitions(example_support PUBLIC _XOPEN_SOURCE=700)
target_link_libraries(example_support PUBLIC halftile::halftile PkgConfig::jansson m)

add_executable(block block/main.c block/step.c block/exact.c)
target_link_libraries(block PRIVATE example_support)

# libvips is large, so the other example does not wait for it to be installed.
pkg_check_modules(vips IMPORTED_TARGET vips)
if(vips_FOUND)
  add_executable(vit vit/main.c vit/config.c vit/load.c vit/forward.c vit/photo.c)
  target_link_libraries(vit PRIVATE example_support PkgConfig::vips)
endif()
