/* Queries and keys as pairs of int16, scaled so that no finished sum overflows an int32: by the
 * Cauchy-Schwarz inequality, it is at most the product of its operands' 2-norms.
 *
 * Each channel's dither is added before rounding, and its share is taken out of the scores again.
 * That makes the channels' errors independent whatever the data, and no larger. */
#pragma once

#include "attention/kernels/pieces.h"
#include "vector/lanes.h"

/* Of a query, and of a key. Its square is just under 2^31, with room for rounding. */
#define SCORE_NORM 46280.0F
/* The crossed tile adds a query's elements to a key's. */
#define LARGEST_ELEMENT (SPARE_ADDERS ? 16382.0F : 32765.0F)

enum {
    CENTRE_KEYS = 16
};

/* The keys that every query sees; or the first few, which all but the first queries see. */
static inline ht_range keys_for_centre(const ht_attention_task *task)
{
    if (task->mask.first.data)
        return (ht_range){0};
    ht_range shared = {task->first_seen + task->settings->queries - 1,
                       ht_max(task->last_seen + 1, CENTRE_KEYS)};
    return intersect(shared, (ht_range){0, task->all_keys});
}

/* Integers resolve a row only down to a share of its norm, and the keys of many models share a
 * large offset. So the int16 route subtracts the mean of a few keys from them all. A query may use
 * that mean only if it sees those keys, which their positions alone must show. */
static inline void find_centre(prefill_state *state)
{
    const ht_attention_task *task = state->task;
    ht_range keys = keys_for_centre(task);
    int64_t spacing = ht_length(keys) / CENTRE_KEYS;
    float *mean = state->centre.mean;
    memset(mean, 0, (size_t)ht_round_up(state->depth, LANES) * sizeof *mean);
    state->centre.first = spacing > 0 ? keys.end - 1 - task->last_seen : 0;
    for (int64_t i = 0; spacing > 0 && i < CENTRE_KEYS; i++) {
        read_cache(state->rows, 0, &task->k, keys.first + i * spacing + spacing / 2, 1);
        for (int64_t d = 0; d < state->depth; d += LANES)
            store(mean + d,
                  fmadd(load(state->rows + d), splat(1.0F / CENTRE_KEYS), load(mean + d)));
    }
}

typedef struct {
    bool of_keys; /* a constant once inlined */
    decoder type;
    const char *from;
    float *to;
    const float *key_mean;
    f32v energy, peak_square, along_mean;
} row_reader;

INLINE void measure_span(void *state, int64_t column, span extent)
{
    row_reader *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        int64_t d = column + i * LANES;
        f32v mean = load(row->key_mean + d);
        f32v x = row->of_keys ? values[i] - mean : values[i];
        store(row->to + d, x);
        row->energy += x * x;
        row->peak_square = max(row->peak_square, x * x);
        row->along_mean = fmadd(values[i], mean, row->along_mean);
    }
}

INLINE f32v nan_to_infinity(f32v x)
{
    return min(x, splat(INFINITY));
}

/* For each row of a piece. */
typedef struct {
    row_sizes sizes;
    f32v along_mean; /* a query's product with the keys' mean */
} packed_rows;

/* Puts a piece of queries or keys in `state->rows`, the keys less their centre. */
INLINE packed_rows measure_piece(const prefill_state *state, ht_rows from, int64_t rows,
                                 bool of_keys)
{
    row_reader row = {.of_keys = of_keys,
                      .type = make_decoder(from.dtype),
                      .to = state->rows,
                      .key_mean = state->centre.mean};
    f32v energies[LANES], peak_squares[LANES], along_mean[LANES];
    for (int64_t i = 0, pitch = state->row_pitch, depth = state->depth; i < LANES; i++) {
        row.from = ht_row(&from, i);
        row.energy = row.peak_square = row.along_mean = splat(0);
        if (i < rows)
            for_each_span(measure_span, &row, depth);
        energies[i] = row.energy;
        peak_squares[i] = row.peak_square;
        along_mean[i] = row.along_mean;
        row.to += pitch;
    }
    f32v peak = square_root(largest_of_each(peak_squares));
    f32v norm = nan_to_infinity(square_root(sum_each(energies) + 0x1p-90F));
    f32v step = max(peak * (1 / LARGEST_ELEMENT), norm * (1 / SCORE_NORM));
    return (packed_rows){{step, norm}, of_keys ? splat(0) : sum_each(along_mean)};
}

static inline void draw_dither(channel_dither to, int64_t depth, dither_use use)
{
    for (int64_t d = 0; d < depth; d += 2 * LANES) {
        u32v centred[2];
        UNROLLED_FOR (j, 2) {
            f32v drawn = dither(d + j * LANES, use);
            store(to.addends + d + j * LANES, drawn * 0x1p16F);
            centred[j] = (u32v)round_to_int((drawn - 0.5F) * 0x1p24F);
        }
        store(to.pairs + d / 2, (f32v)narrow_high_halves(centred));
    }
}

/* What a row of a piece adds to each of its integer scores. */
typedef struct {
    i32v own_terms;    /* if they are crossed */
    i32v dither_share; /* from the other operand's dither */
} row_excess;

/* Rounds the piece in `state->rows` to `pairs` [D / 2][pitch]. */
APART row_excess round_piece(const prefill_state *state, float *pairs, int64_t pitch, f32v step,
                             bool of_keys)
{
    const float *addends = (of_keys ? state->key_dither : state->query_dither).addends;
    const uint32_t *other = (uint32_t *)(of_keys ? state->query_dither : state->key_dither).pairs;
    float factors[LANES];
    store(factors, 0x1p16F / step); /* so the integer is a lane's top half */
    i32v own_terms = {0}, shares[2] = {0};
    for (int64_t pair = 0, end = state->pairs, row_pitch = state->row_pitch; pair < end;
         pair += LANES) {
        const float *from = state->rows + 2 * pair;
        f32v square[LANES],
            addend[2] = {load(addends + 2 * pair), load(addends + 2 * pair + LANES)};
        UNROLLED_FOR (i, LANES) {
            u32v whole[2];
            UNROLLED_FOR (j, 2)
                whole[j] = (u32v)round_to_int(
                    fmadd(load(from + i * row_pitch + j * LANES), splat(factors[i]), addend[j]));
            square[i] = (f32v)narrow_high_halves(whole);
        }
        transpose(square);
        UNROLLED_FOR (i, LANES / 2)
            if (pair + 2 * i < end) {
                UNROLLED_FOR (j, 2) {
                    int64_t at = pair + 2 * i + j;
                    store(pairs + at * pitch, square[2 * i + j]);
                    shares[j] = dot_i16(shares[j], (u32v)square[2 * i + j], splat_bits(other[at]));
                }
                if (SPARE_ADDERS)
                    own_terms = dot_i16(own_terms, (u32v)square[2 * i], (u32v)square[2 * i + 1]);
            }
    }
    return (row_excess){own_terms, (shares[0] + shares[1]) >> 8};
}

#define EMPTY_RANGE ((size_range){{splat(INFINITY), splat(INFINITY)}, {splat(0), splat(0)}})

/* Lane by lane, until close_range. */
INLINE void widen_range(size_range *range, row_sizes sizes, lanemask in_use)
{
    row_sizes least = range->least, most = range->most;
    range->least = (row_sizes){min(least.step, blend(in_use, sizes.step, least.step)),
                               min(least.norm, blend(in_use, sizes.norm, least.norm))};
    range->most = (row_sizes){max(most.step, blend(in_use, sizes.step, most.step)),
                              max(most.norm, blend(in_use, sizes.norm, most.norm))};
}

INLINE row_sizes largest_sizes(row_sizes sizes)
{
    return (row_sizes){splat(max_lanes(sizes.step)), splat(max_lanes(sizes.norm))};
}

INLINE size_range close_range(size_range range)
{
    row_sizes least = largest_sizes((row_sizes){-range.least.step, -range.least.norm});
    return (size_range){{-least.step, -least.norm}, largest_sizes(range.most)};
}

/* The queries that the centre is hidden from, in part. */
INLINE lanemask lanes_before_centre(const prefill_state *state, const query_tile *queries,
                                    int vector)
{
    int64_t first = ht_clamp(state->centre.first - queries->run.query, INT32_MIN, INT32_MAX);
    return less_int(queries->position[vector], splat_int((int32_t)first));
}

APART void pack_queries(const prefill_state *state, query_tile *queries)
{
    float scale = state->task->settings->scale;
    size_range range = EMPTY_RANGE;
    for (int i = 0; i < queries->vectors; i++) {
        query_run run = vector_run(state, queries, i);
        ht_matrix q = run_rows(state->task, &state->task->q, run, 0);
        if (!open_piece(state, &q, run.rows)) {
            read_run(state->rows, state->row_pitch, state->task, &state->task->q, run, 0,
                     q.columns);
            q = ht_f32_matrix(state->rows, run.rows, q.columns, state->row_pitch);
        }
        packed_rows piece = measure_piece(state, ht_rows_of(&q), q.rows, false);
        row_excess excess = round_piece(state, (float *)&queries->query_pairs[0][i], TILE_COLUMNS,
                                        piece.sizes.step, false);
        queries->start[i] = -(u32v)excess.dither_share;
        if (is_crossed(i, queries->vectors))
            queries->start[i] -= (u32v)excess.own_terms;
        queries->offset[i] = piece.along_mean * scale;
        queries->step[i] = piece.sizes.step * scale;

        f32v step = blend(lanes_before_centre(state, queries, i), splat(INFINITY),
                          nan_to_infinity(absolute(queries->step[i])));
        queries->sizes[i] = (row_sizes){blend(lanes_in_use(queries, i), step, splat(0)),
                                        nan_to_infinity(piece.sizes.norm * fabsf(scale))};
        widen_range(&range, queries->sizes[i], lanes_in_use(queries, i));
    }
    queries->range = close_range(range);
}

APART void pack_keys(const prefill_state *state, key_block *block)
{
    size_range range = EMPTY_RANGE;
    for (int64_t key = 0; key < padded_keys(block->count); key += LANES) {
        int64_t rows = ht_clamp(block->count - key, 0, LANES);
        ht_rows from = open_cache(state, &state->task->k, key, rows);
        row_sizes sizes = measure_piece(state, from, rows, true).sizes;
        row_excess excess =
            round_piece(state, block->key_pairs + key, BLOCK_KEYS, sizes.step, true);
        store(block->key_terms + key, (f32v)excess.own_terms);
        store(block->key_offsets + key, -to_float(excess.dither_share) * sizes.step);
        store(block->key_steps + key, sizes.step);
        store(block->key_norms + key, sizes.norm);
        widen_range(&range, sizes, first_lanes(rows));
    }
    block->range = close_range(range);
}
