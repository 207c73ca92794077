# The fuzzers. tests/README.md describes them.

option(HALFTILE_FUZZERS "Build the fuzzers, with clang" OFF)

add_library(halftile_fuzz_cases OBJECT any_call.c any_query.c any_view.c arguments.c draft.c
                                       operations.c)
target_link_libraries(halftile_fuzz_cases PUBLIC halftile_test_support)
target_compile_options(halftile_fuzz_cases PRIVATE -O2 -fno-sanitize=address,undefined,thread)

add_executable(test_any_call test_any_call.c)
target_link_libraries(test_any_call PRIVATE halftile_fuzz_cases)
add_test(NAME test_any_call COMMAND test_any_call)

# Objects, so that they are compiled and analysed even where libFuzzer cannot be linked.
add_library(halftile_fuzz_reader OBJECT ../../examples/common/safetensors.c)
target_compile_definitions(halftile_fuzz_reader PRIVATE mmap=map_exactly munmap=unmap_exactly)
target_link_libraries(halftile_fuzz_reader PRIVATE halftile::halftile)
foreach(fuzzer fuzz_calls fuzz_safetensors)
  add_library(${fuzzer}_main OBJECT ${fuzzer}.c)
  target_link_libraries(${fuzzer}_main PUBLIC halftile_test_support)
endforeach()
target_include_directories(fuzz_safetensors_main PRIVATE ../../examples/common)

if(HALFTILE_FUZZERS)
  add_executable(fuzz_calls)
  add_executable(fuzz_safetensors)
  target_link_libraries(fuzz_calls PRIVATE fuzz_calls_main halftile_fuzz_cases -fsanitize=fuzzer)
  target_link_libraries(fuzz_safetensors PRIVATE fuzz_safetensors_main halftile_fuzz_reader jansson
                                                 -fsanitize=fuzzer)
  # libFuzzer refuses to start without coverage, which only `make fuzz` gives the library itself.
  target_compile_options(fuzz_calls_main PRIVATE -fsanitize=fuzzer-no-link)
  target_compile_options(halftile_fuzz_reader PRIVATE -fsanitize=fuzzer-no-link)

  file(GLOB headers safetensors/*)
  list(JOIN headers , headers)
  add_test(NAME fuzz_calls COMMAND fuzz_calls -seed=1 -runs=1000 -len_control=0 -verbosity=0)
  add_test(NAME fuzz_safetensors
           COMMAND fuzz_safetensors -seed=1 -runs=50000 -seed_inputs=${headers} -verbosity=0
                   -dict=${CMAKE_CURRENT_SOURCE_DIR}/safetensors.dict)
endif()
