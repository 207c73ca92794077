find_package(PkgConfig REQUIRED)
pkg_check_modules(example_libraries REQUIRED IMPORTED_TARGET jansson stb libjpeg libexif)

add_library(example_support STATIC common/support.c common/safetensors.c)
target_include_directories(example_support PUBLIC common)
target_compile_definitions(example_support PUBLIC _XOPEN_SOURCE=700)
target_link_libraries(example_support PUBLIC halftile::halftile PkgConfig::example_libraries m)

add_executable(block block/main.c block/step.c block/exact.c)
add_executable(vit vit/main.c vit/config.c vit/load.c vit/forward.c vit/photo.c)
target_link_libraries(block PRIVATE example_support)
target_link_libraries(vit PRIVATE example_support)
