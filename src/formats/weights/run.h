/* What a format's file supplies:
 *
 *     INLINE bool load_<file>_codes(f32v *values, code_run run, code_form form,
 *                                   code_reader *reader)
 *
 * It must load AS_F32. For another form it may return false, and codes.h makes that from f32. */
#pragma once

#include "formats/kernels/decode.h"

typedef enum {
    AS_F32,
    AS_MIXED_F32, /* see fp8.h */
    /* These two are for codes that a bf16 holds. Each word has two neighbours along K: */
    AS_BF16,      /* from a run along K, in half as many vectors */
    AS_BF16_STEPS /* from two runs along N */
} code_form;

/* `count` codes side by side, and then zeros. The format and the vectors are constants. */
typedef struct {
    ht_weight_format format;
    int vectors; /* of f32: a span, or half of one */
    int64_t count;
    const char *at;
    const char *next; /* the second run, for AS_BF16_STEPS */
    bool is_odd;      /* its place along K, for a run along N */
} code_run;

/* What a loop keeps in registers. */
typedef struct {
#ifdef HAS_BYTE_LOOKUP
    widening_table table;
#endif
    u8v nan_watch; /* a byte becomes zero once a NaN has been loaded as a number */
} code_reader;

/* How many of `count` elements lie in the piece of `size` that follows the first `before`. */
INLINE size_t piece_of(int64_t count, int64_t before, int64_t size)
{
    return (size_t)ht_clamp(count - before, 0, size);
}

#ifdef HAS_BYTE_LOOKUP
/* The order of words that comes out as it was after one zip of quarters, or after two. */
INLINE u32v deal_words(u32v words, int zips)
{
    i32v lane = lane_numbers(), quarter = lane >> 2, word = lane & 3;
    i32v order = zips == 1 ? (word >> 1) * 8 + quarter * 2 + (word & 1) : word * 4 + quarter;
    return (u32v)permute((f32v)words, order);
}
#endif
