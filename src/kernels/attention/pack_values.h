/* Values as pairs of int16, two keys to a word. Each row has a step of its own, which its weights
 * then carry: a sink's tiny value, or one huge row, costs the others nothing. */
#ifndef HT_KERNELS_ATTENTION_PACK_VALUES_H
#define HT_KERNELS_ATTENTION_PACK_VALUES_H

#include "kernels/attention/balance.h"
#include "kernels/attention/pieces.h"
#include "kernels/attention/quarantine.h"

/* About a row's largest integer. Larger values would leave the weights too small a norm. */
#define VALUE_PEAK 15000.0F
#define LARGEST_WEIGHT_NORM 32750.0F

enum {
    /* The crossed tile adds values to weights, so it stores them lower by this. */
    VALUE_SHIFT = SPARE_ADDERS ? 1 << 14 : 0,
    /* The guard counts the integers below this, which say little of a sum's size. */
    SMALL_VALUE = 512
};

typedef struct {
    decoder type;
    const char *from;
    float *to;
    const float *gain;
    i32v peak;
} value_balancer;

INLINE void balance_value_span(void *state, int64_t column, span extent)
{
    value_balancer *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        f32v x = values[i] * load(row->gain + column + i * LANES);
        store(row->to + column + i * LANES, x);
        row->peak = max_int(row->peak, (i32v)absolute(x));
    }
}

/* Puts a piece of values in `state->rows`, balanced, and returns each row's largest. */
static __attribute__((noinline)) f32v balance_values(const tile_state *state, ht_rows from,
                                                     int64_t rows)
{
    value_balancer row = {
        .type = make_decoder(from.dtype), .to = state->rows, .gain = state->balance.value_gain};
    int64_t pitch = state->row_pitch, width = state->task->v.columns;
    int64_t padded = ht_round_up(width, LANES), channels = state->channels;
    f32v peaks[LANES];
    for (int64_t i = 0; i < LANES; i++, row.to += pitch) {
        row.from = ht_row(&from, i);
        row.peak = splat_int(0);
        if (i < rows)
            for_each_span(balance_value_span, &row, width);
        for (int64_t channel = padded; channel < channels; channel += LANES)
            store(row.to + channel, splat(0));
        peaks[i] = (f32v)row.peak;
    }
    return largest_of_each(peaks);
}

INLINE bool any_too_large(f32v peaks)
{
    return any(less_int((i32v)splat(0x1p40F), (i32v)peaks));
}

/* Balances a piece again, without its values that are not finite. */
static __attribute__((noinline, cold)) f32v screen_values(const tile_state *state, key_block *block,
                                                          int64_t key, int64_t rows)
{
    ht_matrix piece = ht_matrix_rows(&state->task->v, block->begin + key, rows);
    read_values(state->rows, state->row_pitch, &piece);
    block->has_taint |=
        quarantine_values(block->tainted + key, state->rows, state->row_pitch, &piece);
    return balance_values(state, ht_f32_rows(state->rows, state->row_pitch), rows);
}

/* What a block's rows add up to, in a vector of channels. */
typedef struct value_tally {
    f32v energy;
    u32v bits;  /* ored */
    i16v small; /* counted for even and odd keys */
    i32v own_terms;
} value_tally;

/* Rounds the piece in `state->rows`. Values and weights are rounded up or down at random, with the
 * right mean. So their errors are independent from key to key whatever the data, which is what the
 * guard counts on. */
INLINE void round_values(const tile_state *state, key_block *block, int64_t key, f32v factor)
{
    const float integer_in_low_bits = 0x1.8p23F - VALUE_SHIFT;
    float factors[LANES], nudges[LANES];
    store(factors, factor);
    store(nudges, dither(block->begin + key, VALUE_DITHER) - (0.5F - 0x1p-9F));
    int64_t pitch = state->pitch, row_pitch = state->row_pitch, channels = state->channels;
    for (int64_t channel = 0; channel < channels; channel += LANES) {
        value_tally tally = block->tallies[channel / LANES];
        const float *from = state->rows + channel;
        float *to = block->value_pairs + key / 2 * pitch + channel;
        uint32_t *terms = block->value_terms + key / TILE_ROWS * pitch + channel;
        u32v pairs[LANES / 2];
        UNROLLED_FOR (i, LANES / 2) {
            f32v x[2], y[2];
            UNROLLED_FOR (j, 2) {
                x[j] = load(from + (2 * i + j) * row_pitch);
                y[j] = fmadd(x[j], splat(factors[2 * i + j]), splat(nudges[2 * i + j]));
            }
            tally.energy += fmadd(y[0], y[0], y[1] * y[1]);
            tally.bits |= (u32v)x[0] | (u32v)x[1];
            pairs[i] = ((u32v)(y[0] + integer_in_low_bits) & 0xFFFF) |
                       (u32v)(y[1] + integer_in_low_bits) << 16;
            store(to + i * pitch, (f32v)pairs[i]);
            tally.small -= (u16v)pairs[i] + (VALUE_SHIFT + SMALL_VALUE) <= 2 * SMALL_VALUE;
            if (SPARE_ADDERS && i % 2)
                tally.own_terms = dot_i16(tally.own_terms, pairs[i - 1], pairs[i]);
            if (SPARE_ADDERS && (2 * i + 2) % TILE_ROWS == 0)
                store(terms += pitch, (f32v)tally.own_terms);
        }
        block->tallies[channel / LANES] = tally;
    }
}

/* No finished sum overflows an int32: it is at most the product of a channel's norm and the
 * weights'. */
static inline void sum_up_values(const tile_state *state, key_block *block)
{
    float padding = (float)(padded_keys(block->count) - block->count);
    f32v widest = splat(0), most_small = splat(0), live_channels = splat(0);
    for (int64_t channel = 0; channel < state->channels; channel += LANES) {
        const value_tally *tally = &block->tallies[channel / LANES];
        f32v live =
            blend(less_int(splat_int(0), (i32v)(tally->bits & ~SIGN_BIT)), splat(1), splat(0));
        f32v small = to_float(((i32v)tally->small & 0xFFFF) + ((i32v)tally->small >> 16));
        store(block->live + channel, live);
        widest = max(widest, tally->energy);
        most_small = max(most_small, (small - padding) * live);
        live_channels += live;
    }
    const float rounding = 12; /* the most that it adds to either norm */
    _Static_assert(BLOCK_KEYS < 12 * 12, "see `rounding`");
    block->value_norm = sqrtf(max_lanes(widest)) + rounding;
    float room = 2.147e9F / block->value_norm - rounding;
    block->weight_norm = room < LARGEST_WEIGHT_NORM ? room : LARGEST_WEIGHT_NORM;
    block->all_live = sum_lanes(live_channels) == (float)state->task->v.columns;
    block->small_root = sqrtf(max_lanes(most_small));
}

/* Returns false if a row is too large. */
static __attribute__((noinline)) bool pack_values(const tile_state *state, key_block *block)
{
    block->has_taint = false;
    memset(block->tainted, 0, sizeof block->tainted);
    for (int64_t channel = 0; channel < state->channels; channel += LANES) {
        block->tallies[channel / LANES] = (value_tally){0};
        store(block->value_terms + channel, splat(0));
    }
    for (int64_t key = 0; key < padded_keys(block->count); key += LANES) {
        int64_t rows = ht_clamp(block->count - key, 0, LANES);
        ht_rows from = open_piece(state, &state->task->v, block->begin + key, rows);
        f32v peak = balance_values(state, from, rows);
        if (any_too_large(peak) && any_too_large(peak = screen_values(state, block, key, rows)))
            return false;
        /* A float's bits are a broken line just under its logarithm. */
        f32v log2_step =
            fmadd(to_float((i32v)max(peak, splat(0x1p-40F))), splat(0x1p-23F), splat(0.09F - 127));
        f32v factor = exp2v(-log2_step, EXP_FULL);
        store(block->log2_value_steps + key, log2_step);
        store(block->value_factors + key, factor);
        store(block->weight_dither + key, dither(block->begin + key, WEIGHT_DITHER) + 0x1p15F);
        round_values(state, block, key, factor * VALUE_PEAK);
    }
    sum_up_values(state, block);
    return true;
}

#endif
