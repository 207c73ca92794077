# libggml-halftile.so holds all of halftile. It leaves ggml's functions to the program that loads it.
if(NOT EXISTS ${HALFTILE_GGML}/src/ggml-backend-impl.h) # it may have gone since the last build
  message(WARNING "No ggml back end: ${HALFTILE_GGML} has no src/ggml-backend-impl.h")
  unset(HALFTILE_GGML CACHE)
  return()
endif()
find_package(OpenMP REQUIRED COMPONENTS C)

# What that ggml will call itself.
file(STRINGS ${HALFTILE_GGML}/CMakeLists.txt numbers REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH)")
string(REGEX MATCHALL "[0-9]+" numbers "${numbers}")
list(JOIN numbers . version)
execute_process(COMMAND git rev-parse --short HEAD WORKING_DIRECTORY ${HALFTILE_GGML}
                OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT commit)
  set(commit unknown)
endif()

add_library(ggml-halftile MODULE src/attention.c src/backend.c src/device.c src/host.c
                                 src/precision.c src/products.c src/views.c src/weights.c)
target_compile_definitions(ggml-halftile PRIVATE _DEFAULT_SOURCE BUILT_VERSION="${version}"
                                                 BUILT_COMMIT="${commit}")
target_include_directories(ggml-halftile SYSTEM PRIVATE ${HALFTILE_GGML}/include ${HALFTILE_GGML}/src)
target_link_libraries(ggml-halftile PRIVATE halftile::static OpenMP::OpenMP_C)
target_link_options(ggml-halftile PRIVATE LINKER:--exclude-libs,ALL)

# It stands in for the program that loads the back end, so its functions come before ggml's.
add_executable(test_back_end EXCLUDE_FROM_ALL ../tests/ggml/test_back_end.c)
target_compile_definitions(test_back_end PRIVATE _GNU_SOURCE)
target_include_directories(test_back_end SYSTEM PRIVATE ${HALFTILE_GGML}/include ${HALFTILE_GGML}/src)
target_link_directories(test_back_end PRIVATE ${HALFTILE_GGML_BUILD}/bin)
target_link_libraries(test_back_end PRIVATE ggml ggml-base cmocka m ${CMAKE_DL_LIBS})
set_target_properties(test_back_end PROPERTIES ENABLE_EXPORTS ON)
