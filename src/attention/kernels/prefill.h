/* Prefill's working state, and its microkernel. attention/attention.h draws the layout.
 *
 * No lane's bits may depend on another lane, or on a key that it does not see. So whatever looks at
 * a whole tile or block only decides which work can be left out, and never how it is rounded. */
#pragma once

#include "attention/kernels/row_list.h"
#include "attention/kernels/scores.h"
#include "formats/kernels/bf16_pairs.h"
#include "vector/crossed_tile.h"

enum {
    BLOCK_KEYS = HT_BLOCK_KEYS,
    BLOCK_MICROPANELS = BLOCK_KEYS / TILE_ROWS,
    /* For guard.h, each band of channels is dealt into guard groups of eight. */
    BAND_GROUPS = LANES < 8 ? LANES : 8,
    BAND_CHANNELS = 8 * BAND_GROUPS
};
_Static_assert(BLOCK_KEYS % TILE_ROWS == 0 && BLOCK_KEYS % LANES == 0 && TILE_ROWS % 2 == 0,
               "a block is whole micropanels of whole pairs of keys, and whole vectors");
_Static_assert(TILE_COLUMNS <= 64, "a word has a bit for each of a tile's queries");

/* One number for each query of a tile. */
typedef f32v per_query[TILE_VECTORS];

/* Of packed queries or keys, for knowing a score's error. Infinite where one cannot be packed. */
typedef struct {
    f32v step, norm;
} row_sizes;

/* The least and the most of those, over a tile or a block, in every lane. */
typedef struct {
    row_sizes least, most;
} size_range;

/* What guard.h knows of a vector of queries, in the units of their sums. */
typedef struct {
    f32v *floors;     /* [groups]: under the same sums over |v|, in a group's every channel */
    f32v noise;       /* the variance that rounding has added to each sum */
    f32v mass;        /* the sum of the weights, each times its value's step */
    f32v uneven_mass; /* the part of that in blocks whose values were too uneven for int16 */
} noise_account;

/* The part of a vector of queries' sums that heavy_keys.h takes in f32. */
typedef struct {
    f32v shrink; /* which each lane's row has yet to be multiplied by */
    float *rows; /* [LANES][pitch] */
    bool started;
} heavy_sums;

typedef struct {
    per_query top, total;        /* the running softmax */
    i32v position[TILE_VECTORS]; /* of each lane's query, from the run's first */
    query_run run;
    int vectors;
    bool finished, may_skip;
    float skipped_top;  /* above every score in the blocks that weightless.h has skipped */
    bool has_f32;       /* whether `queries` has been read */
    per_query *queries; /* [D] */
    per_query *sums;    /* [channels] */
    ht_attention_report work;

    /* The int16 route's. */
    per_query *query_pairs;        /* [D / 2] */
    per_query step, offset;        /* these undo the packing of scores, after the key's own */
    u32v start[TILE_VECTORS];      /* of its integer sums */
    row_sizes sizes[TILE_VECTORS]; /* times the scale of scores */
    size_range range;
    noise_account accounts[TILE_VECTORS];
    heavy_sums heavy[TILE_VECTORS];
} query_tile;

typedef struct {
    int64_t begin, count;
    float reach; /* for weightless.h; negative until it is needed */
    bool loaded;
    bool has_f32;         /* whether `keys` has been read */
    bool prefetches_next; /* true for its first tile, under whose products the next block arrives */
    float *keys;          /* [BLOCK_KEYS][key_pitch] */
    float *values;        /* [BLOCK_KEYS][pitch] */
    bool has_taint, tainted[BLOCK_KEYS];

    /* The int16 route's. */
    float *key_pairs;   /* [D / 2][BLOCK_KEYS] */
    float *value_pairs; /* [BLOCK_KEYS / 2][pitch] */
    float key_steps[BLOCK_KEYS], key_norms[BLOCK_KEYS], key_offsets[BLOCK_KEYS];
    size_range range;
    float log2_value_steps[BLOCK_KEYS], value_factors[BLOCK_KEYS], weight_dither[BLOCK_KEYS];
    float *floors; /* [groups][BLOCK_KEYS]: a group's least |value|, over the value's step */
    int huge_count;
    uint8_t huge_keys[BLOCK_KEYS];  /* whose values are too large to pack */
    uint32_t key_terms[BLOCK_KEYS]; /* see crossed_tile.h */
    uint32_t *value_terms; /* [BLOCK_MICROPANELS + 1][pitch]: of the keys before each micropanel */
} key_block;

/* What the int16 route subtracts from every key. */
typedef struct {
    float *mean;   /* [D] */
    int64_t first; /* the first query that sees all the keys that it was taken from */
} key_centre;

/* The dither of each channel of the queries, or of the keys. */
typedef struct {
    float *addends; /* [D]: from 0 to 1, times 2^16 */
    float *pairs;   /* [D / 2]: less a half, times 256, as int16 */
} channel_dither;

typedef struct {
    const ht_attention_task *task;
    int64_t depth, pairs; /* D, and half of it rounded up to even */
    int64_t key_pitch;
    int64_t width, channels, pitch; /* Dv; in whole micropanels; and that in whole vectors */
    per_query *scores;              /* [BLOCK_KEYS] */
    float *rows;                    /* [LANES][row_pitch]: rows on their way in or out */
    int64_t row_pitch;
    query_tile *tiles;
    int64_t tile_count;
    int64_t block_step; /* from one block's first key to the next's */
    key_block block;
    bool in_bf16; /* which uses the int16 route's pairs, with the keys' as [BLOCK_KEYS][D / 2] */
    float query_peak; /* for weightless.h; negative until it is needed */

    /* The int16 route's. */
    float unit;
    int64_t groups; /* of channels, in whole bands; the last band takes what is left */
    key_centre centre;
    channel_dither query_dither, key_dither;
    f32v *heavy_weights; /* [BLOCK_KEYS] */
} prefill_state;

/* Whether heads are so short that a tile's queries go on from one of them into the next. */
static inline bool heads_share_tiles(const ht_attention_settings *settings)
{
    return settings->queries < 2 * TILE_COLUMNS;
}

INLINE bool on_int16(const prefill_state *state)
{
    return FAST_I16_DOT && state->unit > 0;
}

INLINE bool on_bf16(const prefill_state *state)
{
    return READS_BF16_PAIRS && state->in_bf16;
}

INLINE lanemask lanes_in_use(const query_tile *queries, int vector)
{
    return first_lanes(queries->run.rows - (int64_t)vector * LANES);
}

INLINE query_run vector_run(const prefill_state *state, const query_tile *queries, int vector)
{
    int64_t row = (int64_t)vector * LANES;
    return part_of_run(state->task, queries->run, row, ht_min(queries->run.rows - row, LANES));
}

/* The first and the last of the block's keys that each lane's position lets it see. */
typedef struct {
    i32v first, last;
} lane_view;

INLINE lane_view view_of_lanes(const prefill_state *state, const query_tile *queries, int vector)
{
    const ht_attention_task *task = state->task;
    int64_t origin = state->block.begin - queries->run.query, far = 1 << 20;
    i32v position = queries->position[vector];
    return (lane_view){
        max_int(position - (int32_t)ht_clamp(origin - task->first_seen, -far, far), splat_int(0)),
        min_int(position - (int32_t)ht_clamp(origin - task->last_seen, -far, far),
                splat_int((int32_t)state->block.count - 1))};
}

INLINE void count_work(const prefill_state *state, query_tile *queries, bool int16,
                       int64_t products)
{
    ht_attention_report *work = &queries->work;
    *(int16            ? &work->int16_products
      : on_bf16(state) ? &work->bf16_products
                       : &work->f32_products) += (uint64_t)products;
}

/* For products that were counted as int16's. */
INLINE void recount_as_f32(query_tile *queries, int64_t products)
{
    queries->work.int16_products -= (uint64_t)products;
    queries->work.f32_products += (uint64_t)products;
}

/* A block is zero up to here. */
static inline int64_t padded_keys(int64_t count)
{
    return ht_round_up(ht_round_up(count, TILE_ROWS), LANES);
}

INLINE void prefetch_next_block(const prefill_state *state, const ht_cache *cache, int64_t begin,
                                int64_t end)
{
    if (!state->block.prefetches_next)
        return;
    int64_t first = state->block.begin + state->block_step;
    end = ht_min(first + ht_min(end, BLOCK_KEYS), state->task->keys.end);
    prefetch_cache(cache, ht_max(first + begin, 0), end);
}

/* Rows of a product's broadcast operand. */
typedef struct {
    tile_operand words;
    const uint32_t *own_terms; /* for DOT_I16 */
} broadcast_operand;

/* `vectors` is a constant once inlined, here and in all the functions that take it. */
INLINE tile_shape microkernel_shape(dot_kind kind, int vectors)
{
    return (tile_shape){kind, kind == DOT_I16 ? crossed_tile_rows(vectors) : TILE_ROWS, vectors};
}

/* Multiplies the rows of `a` from `row` on. Only integer sums have a `start`. */
INLINE void run_microkernel(tile *sums, tile_shape shape, broadcast_operand a, int64_t row,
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
INLINE void add_values(const prefill_state *state, query_tile *queries, ht_range keys,
                       const block_weights *weights, dot_kind kind, int vectors)
{
    int64_t keys_per_word = kind == DOT_F32 ? 1 : 2, first = keys.first / keys_per_word;
    int64_t pitch = state->pitch, channels = state->channels;
    const float *words = kind == DOT_F32 ? state->block.values : state->block.value_pairs;
    broadcast_operand values = {{words + first * pitch, pitch, 1}, weights->value_terms};
    const per_query *columns = (const per_query *)state->scores + first;
    tile_shape shape = microkernel_shape(kind, vectors);
    per_query *sums = queries->sums;
    int64_t prefetched = 0,
            share = state->block.prefetches_next ? BLOCK_KEYS * shape.rows / (channels + 1) + 1 : 0;
    for (int64_t channel = 0; channel < channels; channel += shape.rows, sums += shape.rows) {
        prefetch_next_block(state, &state->task->v, prefetched, prefetched + share);
        prefetched += share;
        tile product;
        run_microkernel(&product, shape, values, channel, columns, weights->start,
                        ht_length(keys) / keys_per_word);
        UNROLLED_FOR (i, vectors)
            UNROLLED_FOR (row, shape.rows) {
                f32v sum = tile_sum(&product, kind, row, i);
                sums[row][i] = fmadd(sums[row][i], weights->shrink[i],
                                     kind == DOT_I16 ? sum * weights->step[i] : sum);
            }
    }
}
