# Compiles each subject's kernels once per instruction set. Only these objects get -m flags.

set(HALFTILE_TARGETS "" CACHE STRING "The instruction sets to build; empty builds all")
option(HALFTILE_MODELLED "For tests: run the AVX targets on a model of their instructions" OFF)
file(GLOB kernel_sources CONFIGURE_DEPENDS src/*/kernels/*.c src/matmul/engines/*.c)
# These multiply integers.
set(dot_sources src/attention/kernels/prefill.c src/matmul/engines/int8.c
    src/matmul/engines/int16.c src/matmul/engines/guarded_int16.c)
set(built_targets "")

# Kernels call one inlined body with several constants. clang would merge those calls into one, with
# a variable, before it inlined them.
include(CheckCCompilerFlag)
check_c_compiler_flag("-mllvm -sink-common-insts=false" HALFTILE_CAN_KEEP_CALLS_APART)
# gcc would pad before every jump's target. Loops stay aligned.
set(kernel_flags -fno-strict-aliasing $<$<C_COMPILER_ID:GNU>:-falign-jumps=1>
    "$<$<BOOL:${HALFTILE_CAN_KEEP_CALLS_APART}>:SHELL:-mllvm -sink-common-insts=false>")

# `header` is in src/simd. `features` are the ht_feature names that the CPU must have, and each is
# also defined for the header as HT_WITH_<feature>. Targets are listed from slowest to fastest.
# One with a BASE adds only an integer dot to that target, and compiles only what uses it.
function(halftile_add_target name header)
  cmake_parse_arguments(PARSE_ARGV 2 target "" "BASE" "FEATURES;FLAGS")
  if(HALFTILE_TARGETS AND NOT name IN_LIST HALFTILE_TARGETS)
    return()
  endif()
  if(TARGET halftile_${target_BASE})
    halftile_add_objects(halftile_${name} ${dot_sources})
  else()
    halftile_add_objects(halftile_${name} ${kernel_sources})
    set(target_BASE ${name})
  endif()
  list(TRANSFORM target_FEATURES PREPEND HT_WITH_ OUTPUT_VARIABLE definitions)
  target_compile_definitions(halftile_${name} PRIVATE HT_TARGET=${name}
                             HT_BASE_TARGET=${target_BASE} HT_SIMD_HEADER="simd/${header}"
                             ${definitions})
  if(HALFTILE_MODELLED AND header MATCHES "^avx")
    target_include_directories(halftile_${name} PRIVATE tests/model)
    # Compiling would take far longer than running, if wide vectors were inlined and optimised.
    set(target_FLAGS -O1 -fno-inline -Dalways_inline=unused -w -Wno-psabi)
    set(target_FEATURES "")
  endif()
  target_compile_options(halftile_${name} PRIVATE ${target_FLAGS} ${kernel_flags})
  list(TRANSFORM target_FEATURES PREPEND " | HT_CPU_")
  string(JOIN "" needs 0 ${target_FEATURES})
  set(built_targets "${built_targets} X(${name}, ${target_BASE}, ${needs}, argument)" PARENT_SCOPE)
  set_property(GLOBAL APPEND PROPERTY halftile_targets ${name})
endfunction()

if(HALFTILE_MODELLED)
  add_compile_definitions(HT_MODELLED)
endif()

halftile_add_target(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  # gcc would rebuild vector constants from integer registers inside loops, instead of loading them.
  set(avx2 -mavx2 -mfma -mf16c -mbmi2 $<$<C_COMPILER_ID:GNU>:-mtune-ctrl=^inter_unit_moves_to_vec>)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # In the tiles it would also keep counters in mask and vector registers, which are reached only
  # by queueing behind the multiplications.
  set(tuning "$<$<IN_LIST:HT_WITH_AVX512,$<TARGET_PROPERTY:COMPILE_DEFINITIONS>>:-mtune=znver3>")
  file(GLOB engine_sources src/matmul/engines/*.c)
  set_source_files_properties(${engine_sources} PROPERTIES COMPILE_OPTIONS
      "$<$<C_COMPILER_ID:GNU>:${tuning};-fno-tree-vectorize;-fno-tree-scev-cprop;-fno-ivopts>")
  halftile_add_target(avx2 avx2.h FEATURES AVX2 FLAGS ${avx2})
  halftile_add_target(avx_vnni avx2.h BASE avx2 FEATURES AVX2 AVX_VNNI FLAGS ${avx2} -mavxvnni)
  halftile_add_target(avx512 avx512.h FEATURES AVX2 AVX512 FLAGS ${avx512})
  halftile_add_target(avx512_vnni avx512.h BASE avx512 FEATURES AVX2 AVX512 AVX512_VNNI
                      FLAGS ${avx512} -mavx512vnni)
  halftile_add_target(avx512_bf16 avx512.h FEATURES AVX2 AVX512 AVX512_VNNI AVX512_BF16 AVX512_VBMI
                      FLAGS ${avx512} -mavx512vnni -mavx512bf16 -mavx512vbmi)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # gcc's early scheduler would hoist loads until the products of a few rows spilled.
  set(neon $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  halftile_add_target(neon neon.h FLAGS ${neon})
  halftile_add_target(neon_bf16 neon.h FEATURES NEON_BF16 FLAGS ${neon} -march=armv8.2-a+bf16)
endif()

if(NOT built_targets)
  message(FATAL_ERROR "HALFTILE_TARGETS=${HALFTILE_TARGETS} names no target of this processor")
endif()
configure_file(cmake/built_targets.h.in src/built_targets.h @ONLY)
