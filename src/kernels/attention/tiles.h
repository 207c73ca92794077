/* The working state of the tiled routes. Queries lie in the vector lanes, so the softmax has no
 * horizontal step, and keys and values are the tile's broadcast operand:
 *
 *     scores[key][query]  = sum over d    of keys[key][d]       * queries[d][query]
 *     sums[c][query]     += sum over key  of values[key][c]     * weights[key][query]
 *
 * A task prepares each block of keys once, and takes it through all of its tiles of queries. */
#ifndef HT_KERNELS_ATTENTION_TILES_H
#define HT_KERNELS_ATTENTION_TILES_H

#include "kernels/attention/scores.h"
#include "kernels/vector/crossed_tile.h"

enum {
    BLOCK_KEYS = 96,
    BLOCK_STRIPS = BLOCK_KEYS / TILE_ROWS
};
_Static_assert(BLOCK_KEYS % TILE_ROWS == 0 && BLOCK_KEYS % LANES == 0 && TILE_ROWS % 2 == 0,
               "a block is whole strips of whole pairs of keys, and whole vectors");
_Static_assert(HT_QUERY_ALIGNMENT % TILE_COLUMNS == 0 && TILE_COLUMNS <= 64, "see attention.h");

/* One number for each query of a tile. */
typedef f32v per_query[TILE_VECTORS];

/* Bounds on some packed queries or keys, from which the guard knows a score's error. */
typedef struct {
    float step, norm;
} row_bounds;

typedef struct {
    per_query top, total;        /* the running softmax */
    per_query reciprocal;        /* of the last total */
    i32v position[TILE_VECTORS]; /* of each lane's query, from the run's first */
    query_run run;
    int vectors;
    bool finished, ends_jury;
    bool has_f32;       /* whether `queries` has been read */
    per_query *queries; /* [D] */
    per_query *sums;    /* [channels] */

    /* The int16 route's. */
    bool on_int16, rejected;
    per_query *query_pairs;   /* [D / 2] */
    per_query step, offset;   /* these undo the packing of scores, after the key's own */
    u32v start[TILE_VECTORS]; /* of its integer sums */
    row_bounds bounds;
    per_query noise; /* the variance that rounding has added to each of a query's sums */
    float *live;     /* [pitch]: not 0 for a channel in which any value so far was not */
    ht_attention_report work;
} query_tile;

typedef struct {
    int64_t begin, count;
    bool loaded, packed, all_live;
    bool has_f32;      /* whether `keys` has been read */
    bool fetches_next; /* true for its first tile, under whose products the next block arrives */
    float *keys;       /* [BLOCK_KEYS][key_pitch] */
    float *values;     /* [BLOCK_KEYS][pitch] */
    bool has_taint, tainted[BLOCK_KEYS];

    /* The int16 route's. */
    float *key_pairs;   /* [D / 2][BLOCK_KEYS] */
    float *value_pairs; /* [BLOCK_KEYS / 2][pitch] */
    float key_steps[BLOCK_KEYS], key_offsets[BLOCK_KEYS];
    row_bounds bounds, strip_bounds[BLOCK_STRIPS];
    float log2_value_steps[BLOCK_KEYS], value_factors[BLOCK_KEYS], weight_dither[BLOCK_KEYS];
    uint32_t key_terms[BLOCK_KEYS]; /* see crossed_tile.h */
    uint32_t *value_terms;          /* [BLOCK_STRIPS + 1][pitch]: of the keys before each strip */
    struct value_tally *tallies;    /* [pitch / LANES] */
    float value_norm, weight_norm;  /* the largest of a channel, and what it leaves for a query */
    float small_root;               /* the square root of the most small values in a channel */
    float *live;                    /* [pitch] */
} key_block;

/* For each channel, what the int16 route has learnt of a head from a sample. */
typedef struct {
    float *key_mean, *key_gain, *query_gain; /* [D] */
    float *value_gain;                       /* [pitch] */
} head_balance;

/* The dither of each channel of the queries, or of the keys. */
typedef struct {
    float *addends; /* [D]: from 0 to 1, times 2^16 */
    float *pairs;   /* [D / 2]: less a half, times 256, as int16 */
} channel_dither;

typedef struct {
    const ht_attention_task *task;
    int64_t depth, pairs; /* D, and half of it rounded up to even */
    int64_t key_pitch;
    int64_t channels, pitch; /* Dv in whole strips, and that in whole vectors */
    per_query *scores;       /* [BLOCK_KEYS] */
    float *rows;             /* [SAMPLE_ROWS][row_pitch]: rows on their way in or out */
    int64_t row_pitch;
    query_tile *tiles;
    int64_t tile_count;
    key_block block;
    head_balance balance;
    channel_dither query_dither, key_dither;
} tile_state;

/* The keys of a block that a tile works on, counted from the block's first, in whole strips. */
typedef struct {
    int64_t begin, end;
} strip_range;

INLINE lanemask lanes_in_use(const query_tile *queries, int vector)
{
    return first_lanes(queries->run.rows - (int64_t)vector * LANES);
}

INLINE query_run vector_run(const tile_state *state, const query_tile *queries, int vector)
{
    int64_t row = (int64_t)vector * LANES;
    return part_of_run(state->task, queries->run, row, ht_min(queries->run.rows - row, LANES));
}

/* A block is zero up to here. */
static inline int64_t padded_keys(int64_t count)
{
    return ht_round_up(ht_round_up(count, TILE_ROWS), LANES);
}

INLINE void prefetch_next_block(const tile_state *state, const ht_matrix *matrix, int64_t begin,
                                int64_t end)
{
    if (!state->block.fetches_next)
        return;
    int64_t first = state->block.begin + BLOCK_KEYS;
    end = ht_min(first + ht_min(end, BLOCK_KEYS), state->task->key_end);
    prefetch_rows(matrix, first + begin, end);
}

/* Rows of a product's broadcast operand. */
typedef struct {
    tile_operand words;
    const uint32_t *own_terms; /* for DOT_I16 */
} strip_operand;

/* `vectors` is a constant once inlined, here and in all the functions that take it. */
INLINE tile_shape strip_shape(dot_kind kind, int vectors)
{
    return (tile_shape){kind, kind == DOT_I16 ? crossed_tile_rows(vectors) : TILE_ROWS, vectors};
}

/* Multiplies the rows of `a` from `row` on. Only integer sums have a `start`. */
INLINE void multiply_strip(tile *sums, tile_shape shape, strip_operand a, int64_t row,
                           const per_query *columns, const u32v *start, int64_t steps)
{
    tile_operand b = {columns, TILE_COLUMNS, 0};
    a.words.words = (const uint32_t *)a.words.words + row * a.words.row;
    if (shape.kind == DOT_I16)
        start_crossed_tile(sums, shape, a.own_terms, row, start);
    else
        clear_tile(sums, shape);
    if (SPARE_ADDERS && shape.kind == DOT_I16)
        multiply_crossed_tile(sums, shape, a.words, b, steps);
    else
        multiply_tile(sums, shape, a.words, b, steps);
}

/* How a block's weights, which are in `state->scores`, join a tile's sums. */
typedef struct {
    per_query shrink;
    per_query step; /* this and the rest for DOT_I16 */
    u32v start[TILE_VECTORS];
    const uint32_t *value_terms;
} block_weights;

/* sums = sums * shrink + weights times values. */
INLINE void add_values(const tile_state *state, query_tile *queries, strip_range keys,
                       const block_weights *weights, dot_kind kind, int vectors)
{
    int64_t keys_per_word = kind == DOT_I16 ? 2 : 1, first = keys.begin / keys_per_word;
    int64_t pitch = state->pitch, channels = state->channels;
    const float *words = kind == DOT_I16 ? state->block.value_pairs : state->block.values;
    strip_operand values = {{words + first * pitch, pitch, 1}, weights->value_terms};
    const per_query *columns = (const per_query *)state->scores + first;
    tile_shape shape = strip_shape(kind, vectors);
    per_query *sums = queries->sums;
    int64_t fetched = 0,
            share = state->block.fetches_next ? BLOCK_KEYS * shape.rows / (channels + 1) + 1 : 0;
    for (int64_t channel = 0; channel < channels; channel += shape.rows, sums += shape.rows) {
        prefetch_next_block(state, &state->task->v, fetched, fetched + share);
        fetched += share;
        tile product;
        multiply_strip(&product, shape, values, channel, columns, weights->start,
                       (keys.end - keys.begin) / keys_per_word);
        UNROLLED_FOR (i, vectors)
            UNROLLED_FOR (row, shape.rows) {
                f32v sum = tile_sum(&product, kind, row, i);
                sums[row][i] = fmadd(sums[row][i], weights->shrink[i],
                                     kind == DOT_I16 ? sum * weights->step[i] : sum);
            }
    }
}

#endif
