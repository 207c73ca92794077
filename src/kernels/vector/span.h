/* Streaming kernels work on spans of a few vectors, so that one branch on an operand's type serves
 * them all, and values go from any type to any type without leaving the registers. */
#ifndef HT_KERNELS_VECTOR_SPAN_H
#define HT_KERNELS_VECTOR_SPAN_H

#include "common.h"
#include "simd/simd.h"

/* For a function with loops of its own, which are better compiled apart from its caller's. */
#define APART static __attribute__((noinline))

/* A span of FP8 codes fills one vector. */
enum {
    SPAN_VECTORS = 4,
    SPAN_ELEMENTS = SPAN_VECTORS * LANES
};

typedef struct {
    int vectors;   /* a constant once inlined: SPAN_VECTORS, or 1 at the end of a row */
    int64_t lanes; /* in use in each vector */
} span;

/* A kind of type is f32, f16, bf16 or this, as the FP8 formats differ only in their constants. */
#define ANY_FP8 HT_E4M3FN

#define FULL_SPAN ((span){SPAN_VECTORS, LANES})
#define VECTOR_SPAN(lanes) ((span){1, (lanes)})

/* Calls an INLINE `body` across a row. It is compiled twice, and the tail rounds as the rest does.
 */
INLINE void for_each_span(void (*body)(void *state, int64_t column, span extent), void *state,
                          int64_t columns)
{
    int64_t column = 0;
    for (; column + SPAN_ELEMENTS <= columns; column += SPAN_ELEMENTS)
        body(state, column, FULL_SPAN);
    for (; column < columns; column += LANES)
        body(state, column, VECTOR_SPAN(ht_min(columns - column, LANES)));
}

/* The same for a body that is light if `kind` is a constant. It then gets a third copy, so that the
 * tail's whole vectors need no mask, which is slow in place. */
INLINE void for_each_span_of(ht_dtype kind, void (*body)(void *state, int64_t column, span extent),
                             void *state, int64_t columns)
{
    if (kind == HT_NO_TYPE || kind == ANY_FP8) {
        for_each_span(body, state, columns);
        return;
    }
    int64_t column = 0, whole = columns & -(int64_t)LANES;
    for (; column + SPAN_ELEMENTS <= columns; column += SPAN_ELEMENTS)
        body(state, column, FULL_SPAN);
    for (; column < whole; column += LANES)
        body(state, column, VECTOR_SPAN(LANES));
    if (whole < columns)
        body(state, whole, VECTOR_SPAN(columns - whole));
}

/* a * b. Zen takes a slow path over a product that underflows, but not over a fused one. */
INLINE f32v times(f32v a, f32v b)
{
    return fmadd(a, b, splat(-0.0F));
}

/* Calls an INLINE `function` whose first argument is a constant: `dtype` if that is f32, f16 or
 * bf16, and HT_NO_TYPE otherwise. It is for loops so light that the branches on a type would show.
 */
#define WITH_CONSTANT_TYPE(dtype, function, ...)                                                   \
    switch (dtype) {                                                                               \
    case HT_F32: function(HT_F32, __VA_ARGS__); break;                                             \
    case HT_F16: function(HT_F16, __VA_ARGS__); break;                                             \
    case HT_BF16: function(HT_BF16, __VA_ARGS__); break;                                           \
    default: function(HT_NO_TYPE, __VA_ARGS__); break;                                             \
    }

/* The same for a `dtype` that must be one of those three. */
#define WITH_WIDE_TYPE(dtype, function, ...)                                                       \
    switch (dtype) {                                                                               \
    case HT_F16: function(HT_F16, __VA_ARGS__); break;                                             \
    case HT_BF16: function(HT_BF16, __VA_ARGS__); break;                                           \
    default: function(HT_F32, __VA_ARGS__); break;                                                 \
    }

/* The same for any value type, as its kind. */
#define WITH_CONSTANT_KIND(dtype, function, ...)                                                   \
    switch (dtype) {                                                                               \
    case HT_F32: function(HT_F32, __VA_ARGS__); break;                                             \
    case HT_F16: function(HT_F16, __VA_ARGS__); break;                                             \
    case HT_BF16: function(HT_BF16, __VA_ARGS__); break;                                           \
    default: function(ANY_FP8, __VA_ARGS__); break;                                                \
    }

INLINE ht_dtype known_or(ht_dtype constant, ht_dtype dtype)
{
    return constant == HT_NO_TYPE ? dtype : constant;
}

INLINE void load_floats(f32v *values, const void *from, span extent)
{
    UNROLLED_FOR (i, extent.vectors)
        values[i] =
            (f32v)load_bytes((const char *)from + i * VECTOR_BYTES, (size_t)extent.lanes * 4);
}

INLINE void store_floats(void *to, const f32v *values, span extent)
{
    UNROLLED_FOR (i, extent.vectors)
        store_bytes((char *)to + i * VECTOR_BYTES, (u32v)values[i], (size_t)extent.lanes * 4);
}

#endif
