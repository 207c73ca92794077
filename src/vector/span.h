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
    SPAN_ELEMENTS = SPAN_VECTORS * LANES,
    BAND_ROWS = 64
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

/* A kind of type is f32, f16, bf16 or this, as the FP8 formats differ only in their constants. */
#define ANY_FP8 HT_E4M3FN

#define FULL_SPAN ((span){SPAN_VECTORS, LANES})
#define VECTOR_SPAN(lanes) ((span){1, (lanes)})
#define RAGGED_SPAN(vectors, elements) ((span){(vectors), (elements) - ((vectors)-1) * LANES})

typedef void span_body(void *state, int64_t column, span extent);

/* Calls an INLINE `body` across a row. It is compiled twice, and the tail rounds as the rest does.
 */
INLINE void for_each_span(span_body *body, void *state, int64_t columns)
{
    int64_t column = 0;
    for (; column + SPAN_ELEMENTS <= columns; column += SPAN_ELEMENTS)
        body(state, column, FULL_SPAN);
    for (; column < columns; column += LANES)
        body(state, column, VECTOR_SPAN(ht_min(columns - column, LANES)));
}

/* The same for a body that is light if `kind` is a constant, so that the tail would show. Where
 * masks are cheap, the tail is then one ragged span; elsewhere its whole vectors are spared them.
 */
INLINE void for_each_span_of(ht_dtype kind, span_body *body, void *state, int64_t columns)
{
    if (kind == HT_NO_TYPE || (kind == ANY_FP8 && !MASKED_MOVES)) {
        for_each_span(body, state, columns);
        return;
    }
    int64_t whole = columns & -(int64_t)SPAN_ELEMENTS, rest = columns - whole;
    for (int64_t column = 0; column < whole; column += SPAN_ELEMENTS)
        body(state, column, FULL_SPAN);
    for (; !MASKED_MOVES && rest >= LANES; whole += LANES, rest -= LANES)
        body(state, whole, VECTOR_SPAN(LANES));
    if (MASKED_MOVES && rest > 2 * LANES)
        body(state, whole, RAGGED_SPAN(4, rest));
    else if (MASKED_MOVES && rest > LANES)
        body(state, whole, RAGGED_SPAN(2, rest));
    else if (rest > 0)
        body(state, whole, VECTOR_SPAN(rest));
}

/* INLINE functions for a matrix: `seek` moves the state to a row. */
typedef struct {
    void (*seek)(void *state, int64_t row);
    span_body *body;
} matrix_body;

INLINE void for_each_tail(matrix_body run, void *state, ht_range band, int64_t step, int64_t column,
                          span extent)
{
    for (int64_t first = band.first; first < band.first + step; first++)
        for (int64_t row = first; row < band.end; row += step) {
            run.seek(state, row);
            run.body(state, column, extent);
        }
}

/* for_each_span_of on every row. The tails of a band of rows go together, in a loop that keeps its
 * masks, and `step` rows apart. */
INLINE void for_each_row_of(ht_dtype kind, matrix_body run, void *state, int64_t rows,
                            int64_t columns, int64_t step)
{
    if (kind == HT_NO_TYPE || !MASKED_MOVES) {
        for (int64_t row = 0; row < rows; row++) {
            run.seek(state, row);
            for_each_span_of(kind, run.body, state, columns);
        }
        return;
    }
    int64_t whole = columns & -(int64_t)SPAN_ELEMENTS, rest = columns - whole;
    for (int64_t first = 0; first < rows; first += BAND_ROWS) {
        ht_range band = {first, ht_min(first + BAND_ROWS, rows)};
        for (int64_t row = first; whole > 0 && row < band.end; row++) {
            run.seek(state, row);
            for (int64_t column = 0; column < whole; column += SPAN_ELEMENTS)
                run.body(state, column, FULL_SPAN);
        }
        if (rest > 2 * LANES)
            for_each_tail(run, state, band, step, whole, RAGGED_SPAN(4, rest));
        else if (rest > LANES)
            for_each_tail(run, state, band, step, whole, RAGGED_SPAN(2, rest));
        else if (rest > 0)
            for_each_tail(run, state, band, step, whole, VECTOR_SPAN(rest));
    }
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
            (f32v)load_bytes((const char *)from + i * VECTOR_BYTES, piece_bytes(extent, i, 1, 4));
}

INLINE void store_floats(void *to, const f32v *values, span extent)
{
    UNROLLED_FOR (i, extent.vectors)
        store_bytes((char *)to + i * VECTOR_BYTES, (u32v)values[i], piece_bytes(extent, i, 1, 4));
}
