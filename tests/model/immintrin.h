/* A model of the AVX2 and AVX-512 intrinsics that src/simd uses, in plain loops over lanes. It
 * takes the place of the compiler's header, so that any x86-64 machine can test every target. */
#ifndef TESTS_MODEL_IMMINTRIN_H
#define TESTS_MODEL_IMMINTRIN_H

#include "model_registers.h"

#include "model_arithmetic.h"
#include "model_conversions.h"
#include "model_shuffles.h"

#include "model_avx2.h"

#endif
