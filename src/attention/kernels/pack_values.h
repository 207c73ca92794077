/* Values as pairs of int16, two keys to a word. Each row has a step of its own, which its weights
 * then carry: a sink's tiny value, or one huge row, costs the others nothing. */
#pragma once

#include "attention/kernels/pieces.h"
#include "attention/kernels/quarantine.h"

/* Above a row's largest integer. Larger values would leave the weights too few bits. */
#define VALUE_PEAK 8190.0F
/* Steps stay within this factor of 1, so that the guard can square them. */
#define VALUE_RANGE 0x1p40F

enum {
    /* The crossed tile adds values to weights, so it stores them lower by this. */
    VALUE_SHIFT = SPARE_ADDERS ? 1 << 14 : 0
};

typedef struct {
    decoder type;
    const char *from;
    float *to;
    i32v peak;
} value_reader;

INLINE void measure_value_span(void *state, int64_t column, span extent)
{
    value_reader *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        store(row->to + column + i * LANES, values[i]);
        row->peak = max_int(row->peak, (i32v)absolute(values[i]));
    }
}

/* Puts a piece of values in the block from `key` on, and returns each row's largest. */
APART f32v measure_values(const prefill_state *state, key_block *block, int64_t key, ht_rows from,
                          int64_t rows)
{
    int64_t pitch = state->pitch, width = state->width, channels = state->channels;
    value_reader row = {.type = make_decoder(from.dtype), .to = block->values + key * pitch};
    f32v peaks[LANES];
    for (int64_t i = 0; i < LANES; i++, row.to += pitch) {
        row.from = ht_row(&from, i);
        row.peak = splat_int(0);
        if (i < rows)
            for_each_span(measure_value_span, &row, width);
        for (int64_t channel = i < rows ? ht_round_up(width, LANES) : 0; channel < channels;
             channel += LANES)
            store(row.to + channel, splat(0));
        peaks[i] = (f32v)row.peak;
    }
    return largest_of_each(peaks);
}

/* Measures a piece again without its values that are not finite, and lists its huge rows. */
static __attribute__((noinline, cold)) f32v
screen_values(const prefill_state *state, key_block *block, int64_t key, int64_t rows)
{
    float *values = block->values + key * state->pitch;
    block->has_taint |=
        quarantine_values(block->tainted + key, values, state->pitch, rows, state->width);
    f32v peak = measure_values(state, block, key, ht_f32_rows(values, state->pitch), rows);
    for (uint32_t huge = lane_bits(less(splat(VALUE_RANGE), peak)); huge; huge &= huge - 1)
        block->huge_keys[block->huge_count++] = (uint8_t)(key + __builtin_ctz(huge));
    return peak;
}

/* The least magnitude in each group of a piece's channels, times its row's `factor`. */
INLINE void find_floors(const prefill_state *state, key_block *block, int64_t key, f32v factor)
{
    int64_t pitch = state->pitch, width = state->width;
    const float *values = block->values + key * pitch;
    for (int64_t group = 0, channel = 0; group < state->groups; group += BAND_GROUPS) {
        int64_t end = group + BAND_GROUPS < state->groups ? channel + BAND_CHANNELS : width;
        f32v least[LANES];
        UNROLLED_FOR (i, LANES)
            least[i] = absolute(load(values + i * pitch + channel));
        /* A last vector that would be short overlaps the one before. */
        for (channel += LANES; channel < end; channel += LANES)
            UNROLLED_FOR (i, LANES)
                least[i] = min(least[i],
                               absolute(load(values + i * pitch + ht_min(channel, end - LANES))));
        transpose(least);
        UNROLLED_FOR (i, BAND_GROUPS)
            store(block->floors + (group + i) * BLOCK_KEYS + key,
                  min(least[i], least[i + LANES - BAND_GROUPS]) * factor);
    }
}

/* Rounds a piece. Values and weights are rounded up or down at random, with the right mean. So
 * their errors are independent from key to key whatever the data, which the guard counts on. */
INLINE void round_values(const prefill_state *state, key_block *block, int64_t key, f32v factor)
{
    const float integer_in_low_bits = 0x1.8p23F - VALUE_SHIFT;
    float factors[LANES], nudges[LANES];
    store(factors, factor);
    store(nudges, dither(block->begin + key, VALUE_DITHER) - (0.5F - 0x1p-9F));
    int64_t pitch = state->pitch, channels = state->channels;
    for (int64_t channel = 0; channel < channels; channel += LANES) {
        const float *from = block->values + key * pitch + channel;
        float *to = block->value_pairs + key / 2 * pitch + channel;
        uint32_t *terms = block->value_terms + key / TILE_ROWS * pitch + channel;
        i32v own_terms = SPARE_ADDERS ? (i32v)load(terms) : splat_int(0);
        u32v pairs[LANES / 2];
        UNROLLED_FOR (i, LANES / 2) {
            u32v whole[2];
            UNROLLED_FOR (j, 2) {
                int row = 2 * i + j;
                f32v x = fmadd(load(from + row * pitch), splat(factors[row]), splat(nudges[row]));
                whole[j] = (u32v)(x + integer_in_low_bits);
            }
            pairs[i] = (whole[0] & 0xFFFF) | whole[1] << 16;
            store(to + i * pitch, (f32v)pairs[i]);
            if (SPARE_ADDERS && i % 2)
                own_terms = dot_i16(own_terms, pairs[i - 1], pairs[i]);
            if (SPARE_ADDERS && (2 * i + 2) % TILE_ROWS == 0)
                store(terms += pitch, (f32v)own_terms);
        }
    }
}

/* It also leaves the block's values in f32. A huge row is packed as zeros. */
APART void pack_values(const prefill_state *state, key_block *block)
{
    block->has_taint = false;
    block->huge_count = 0;
    memset(block->tainted, 0, sizeof block->tainted);
    for (int64_t key = 0; key < padded_keys(block->count); key += LANES) {
        int64_t rows = ht_clamp(block->count - key, 0, LANES);
        ht_rows from = open_cache(state, &state->task->v, key, rows);
        f32v peak = measure_values(state, block, key, from, rows);
        if (any(less_int((i32v)splat(VALUE_RANGE), (i32v)peak)))
            peak = screen_values(state, block, key, rows);
        lanemask huge = less(splat(VALUE_RANGE), peak);
        peak = blend(huge, splat(1), max(peak, splat(1 / VALUE_RANGE)));

        /* A float's bits are a broken line just under its logarithm. */
        f32v log2_step = fmadd(to_float((i32v)peak), splat(0x1p-23F), splat(0.09F - 127));
        f32v factor = exp2v(-log2_step, EXP_FULL);
        store(block->log2_value_steps + key, log2_step);
        store(block->value_factors + key, factor);
        store(block->weight_dither + key, dither(block->begin + key, WEIGHT_DITHER) + 0x1p15F);
        factor = blend(huge, splat(0), factor);
        find_floors(state, block, key, factor);
        round_values(state, block, key, factor * VALUE_PEAK);
    }
}
