#ifndef TESTS_SIMD_PRIMITIVES_H
#define TESTS_SIMD_PRIMITIVES_H

#include "support/support.h"

#include "core/kernels.h"

typedef struct {
    const test *tests;
    int count;
} primitive_tests;

HT_DECLARE_DOT_KERNELS(primitive_tests);

#endif
