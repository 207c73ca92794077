/* The vector types, for an instruction set's header that has defined LANES. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define VECTOR_BYTES (LANES * 4)
typedef float f32v __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t i32v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t u32v __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t i16v __attribute__((vector_size(VECTOR_BYTES))); /* 2 * LANES of them */
typedef uint16_t u16v __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t u64v __attribute__((vector_size(VECTOR_BYTES))); /* half as many */
typedef uint8_t u8v __attribute__((vector_size(VECTOR_BYTES)));   /* 4 * LANES of them */

#define INLINE static inline __attribute__((always_inline, unused))

/* For a count that is constant once inlined, so that arrays of vectors stay in registers. */
#if defined(__clang__)
#define UNROLLED_FOR(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define UNROLLED_FOR(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif

INLINE f32v splat(float value)
{
    return value - (f32v){0};
}

INLINE u32v splat_bits(uint32_t value)
{
    return value + (u32v){0};
}

INLINE i32v splat_int(int32_t value)
{
    return value + (i32v){0};
}
