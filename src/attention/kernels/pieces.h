/* The int16 route packs a piece of up to LANES rows at a time. The piece passes through
 * `state->rows`, so it stays in the first-level cache, and its rows' figures fill one vector. */
#pragma once

#include "attention/kernels/prefill.h"
#include "formats/kernels/decode.h"
#include "vector/noise.h"

typedef enum {
    QUERY_DITHER = 1,
    VALUE_DITHER,
    WEIGHT_DITHER,
    KEY_DITHER
} dither_use;

/* From 0 to 1 in steps of 1/256, for LANES indices from `first`. */
INLINE f32v dither(int64_t first, dither_use use)
{
    return to_float((i32v)(hash_positions((uint64_t)first, 0, scramble(use)) >> 24)) * 0x1p-8F;
}

/* Whether decode_span can read a piece in place, given its first run. If not, the caller copies it
 * to `state->rows`. Rows there that the piece lacks become zero. */
INLINE bool open_piece(const prefill_state *state, const ht_matrix *run, int64_t rows)
{
    int64_t pitch = state->row_pitch;
    if (rows < LANES)
        memset(state->rows + rows * pitch, 0, (size_t)((LANES - rows) * pitch) * sizeof(float));
    return run->rows == rows && ht_has_dense_rows(run) && !run->scales.data;
}

/* A piece of the block's keys or values, from its `key` on. It may be empty. */
INLINE ht_rows open_cache(const prefill_state *state, const ht_cache *cache, int64_t key,
                          int64_t rows)
{
    key = state->block.begin + (rows > 0 ? key : 0);
    ht_matrix run = ht_run_at(cache, key, key + ht_max(rows, 1));
    if (open_piece(state, &run, rows))
        return ht_rows_of(&run);
    read_cache(state->rows, state->row_pitch, cache, key, rows);
    return ht_f32_rows(state->rows, state->row_pitch);
}

/* Lane i is the largest lane of sizes[i], which have no sign. NaN is larger than any number. */
INLINE f32v largest_of_each(const f32v sizes[LANES])
{
    f32v square[LANES];
    UNROLLED_FOR (i, LANES)
        square[i] = sizes[i];
    transpose(square);
    UNROLLED_FOR (round, __builtin_ctz(LANES))
        UNROLLED_FOR (i, LANES / 2 >> round)
            square[i] = (f32v)max_int((i32v)square[2 * i], (i32v)square[2 * i + 1]);
    return square[0];
}
