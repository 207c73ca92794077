/* Streaming kernels work on spans of a few vectors, so that one branch on an operand's type serves
 * them all, and values go from any type to any type without leaving the registers. */
#pragma once

#include "core/common.h"
#include "simd/simd.h"

/* For a function with loops of its own, which are better compiled apart from its caller's. */
#define APART static __attribute__((noinline))

/* A span of FP8 codes fills one vector. */
enum {
    SPAN_VECTORS = 4,
    SPAN_ELEMENTS = SPAN_VECTORS * LANES
};

typedef struct {
    int vectors;   /* a constant once inlined: SPAN_VECTORS, or fewer at the end of a row */
    int64_t lanes; /* in use in the last vector; below 0, the one before is short by as many */
} span;

INLINE int64_t span_elements(span extent)
{
    return (extent.vectors - 1) * LANES + extent.lanes;
}

/* The bytes in use in one of a span's pieces, each of `vectors` vectors of `bytes` an element. The
 * first half of a span of several vectors is always whole. */
INLINE size_t piece_bytes(span extent, int piece, int vectors, int64_t bytes)
{
    int64_t whole = ht_min(vectors, extent.vectors) * LANES;
    if (2 * (piece + 1) * vectors <= extent.vectors)
        return (size_t)(whole * bytes);
    return (size_t)(ht_clamp(span_elements(extent) - piece * whole, 0, whole) * bytes);
}

/* Loops are specialised by "kind": f32, f16, bf16, or this one for all the FP8 formats, which
 * differ only in their constants. HT_NO_TYPE as a kind means that the type is looked at as the loop
 * runs. */
#define ANY_FP8 HT_E4M3FN

#define FULL_SPAN ((span){SPAN_VECTORS, LANES})
#define VECTOR_SPAN(lanes) ((span){1, (lanes)})
#define RAGGED_SPAN(vectors, elements) ((span){(vectors), (elements) - ((vectors)-1) * LANES})

typedef void span_body(void *state, int64_t column, span extent);

/* Calls an INLINE `body` across a row: on full spans, and then on the tail a vector at a time. Both
 * are compiled from one body, so an element rounds the same wherever it lies. */
INLINE void for_each_span(span_body *body, void *state, int64_t columns)
{
    int64_t whole = columns & -(int64_t)SPAN_ELEMENTS;
    for (int64_t column = 0; column < whole; column += SPAN_ELEMENTS)
        body(state, column, FULL_SPAN);
    for (int64_t column = whole; column < columns; column += LANES)
        body(state, column, VECTOR_SPAN(ht_min(columns - column, LANES)));
}

/* The same for a body so light, once `kind` is a constant, that the tail's time would show. Where
 * masks are cheap, the tail is one ragged span. Elsewhere its whole vectors go without masks. This
 * compiles the body up to four times, so prefer for_each_span. */
INLINE void for_each_span_of(ht_dtype kind, span_body *body, void *state, int64_t columns)
{
    if (kind == HT_NO_TYPE || (kind == ANY_FP8 && !MASKED_MOVES)) {
        for_each_span(body, state, columns);
        return;
    }
    int64_t whole = columns & -(int64_t)SPAN_ELEMENTS, rest = columns - whole;
    for (int64_t column = 0; column < whole; column += SPAN_ELEMENTS)
        body(state, column, FULL_SPAN);
    if (rest == 0)
        return;
    for (; !MASKED_MOVES && rest >= LANES; whole += LANES, rest -= LANES)
        body(state, whole, VECTOR_SPAN(LANES));
    if (MASKED_MOVES && rest > 2 * LANES)
        body(state, whole, RAGGED_SPAN(4, rest));
    else if (MASKED_MOVES && rest > LANES)
        body(state, whole, RAGGED_SPAN(2, rest));
    else if (rest > 0)
        body(state, whole, VECTOR_SPAN(rest));
}

/* a * b. Zen takes a slow path over a product that underflows, but not over a fused one. */
INLINE f32v times(f32v a, f32v b)
{
    return fmadd(a, b, splat(-0.0F));
}

/* Calls an INLINE `function` whose first argument is a constant: `dtype` if that is f32, f16 or
 * bf16, and else HT_NO_TYPE. It is for loops so light that the branches on a type would show. */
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
            (f32v)load_bytes((const char *)from + i * VECTOR_BYTES, piece_bytes(extent, i, 1, 4));
}

INLINE void store_floats(void *to, const f32v *values, span extent)
{
    UNROLLED_FOR (i, extent.vectors)
        store_bytes((char *)to + i * VECTOR_BYTES, (u32v)values[i], piece_bytes(extent, i, 1, 4));
}
