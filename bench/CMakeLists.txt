# The benchmark's C parts. They go into its own build of the Python extension, where the linker
# routes each operation through a stopwatch; so C and Python are timed on the very same calls.
add_library(halftile_bench OBJECT native/limits.c native/probe.c native/stopwatch.c native/task_log.c)
target_include_directories(halftile_bench PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(halftile_bench PRIVATE halftile::static)
target_compile_options(halftile_bench PRIVATE -O2)

set(timed cast quantize scaled_add reduce layer_norm rms_norm rope softmax_block merge_block
          merge_attention attention append_kv linear linear_packed linear_quantized grouped_linear
          matmul conv2d conv2d_packed)
list(TRANSFORM timed PREPEND LINKER:--wrap=ht_)
target_link_options(halftile_bench INTERFACE ${timed} LINKER:--wrap=ht_parallel)

if(HALFTILE_PYTHON)
  cmake_language(DEFER DIRECTORY "${PROJECT_SOURCE_DIR}"
                 CALL target_link_libraries _native PRIVATE halftile_bench)
endif()
