# The ranking is compiled in, with the made-up list of targets in ranking/ and a made-up CPU.
add_executable(test_ranking ranking/main.c ../../src/core/target.c ../../src/core/error.c)
target_include_directories(test_ranking PRIVATE ranking ../../src ../../include)
target_link_libraries(test_ranking PRIVATE cmocka)
add_test(NAME test_ranking COMMAND test_ranking)

# The vocabulary's test. primitives.c is compiled for each target, exactly as its kernels are.
add_executable(test_vocabulary main.c)
target_include_directories(test_vocabulary PRIVATE ../../src "${PROJECT_BINARY_DIR}/src")
target_link_libraries(test_vocabulary PRIVATE halftile_test_support)
add_test(NAME test_vocabulary COMMAND test_vocabulary)

get_property(targets GLOBAL PROPERTY halftile_targets)
foreach(target IN LISTS targets)
  add_library(primitives_${target} OBJECT primitives.c)
  foreach(property COMPILE_OPTIONS COMPILE_DEFINITIONS INCLUDE_DIRECTORIES)
    get_target_property(value halftile_${target} ${property})
    set_property(TARGET primitives_${target} PROPERTY ${property} ${value})
  endforeach()
  target_compile_options(primitives_${target} PRIVATE -Ualways_inline) # constant counts need it
  target_link_libraries(primitives_${target} PRIVATE halftile_test_support)
  target_link_libraries(test_vocabulary PRIVATE primitives_${target})
endforeach()
