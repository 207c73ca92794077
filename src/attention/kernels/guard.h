/* Keeps the rounding of weights and values within the promise, for each query from its own weights.
 *
 * The promise is relative to the same attention over |v|, channel by channel. The guard keeps a
 * floor under that: the attention over the least |v| in a group of channels. Block by block, it
 * takes as many of a query's heaviest keys in f32 as leave the rounding's noise under the floor's
 * allowance. So the promise holds after every block, and nothing is ever done again.
 *
 * A hidden key has a weight of zero, and so no part in any figure here. */
#pragma once

#include "attention/kernels/heavy_keys.h"
#include "attention/kernels/pack_values.h"

/* A standard deviation, in units of the promise's u. The promise itself is 8u. */
#define SUM_ERROR_LIMIT 1.5F

/* As integers. With the second, no sum of weights times values overflows an int32. */
#define LARGEST_WEIGHT 32750.0F
#define LARGEST_MASS 262000.0F

/* Bounds on each query's weights in a block: on any one, on their sum, and on their number. */
typedef struct {
    f32v largest, mass, count;
} weight_sizes;

INLINE f32v weight_step(weight_sizes sizes)
{
    f32v step = max(sizes.largest * (1 / LARGEST_WEIGHT), sizes.mass * (1 / LARGEST_MASS));
    return max(step, splat(0x1p-60F)); /* so that its noise is never flushed to zero */
}

/* The most variance that rounding adds to a sum. Each rounding has 1/6 of its step's square on
 * average; a weight's meets a value of at most 1, and a value's meets its weight. */
INLINE f32v block_noise(weight_sizes sizes)
{
    f32v step = weight_step(sizes);
    f32v noise = fmadd(step * sizes.count * (1.0F / 6), step,
                       sizes.largest * sizes.mass * (1 / (6 * VALUE_PEAK * VALUE_PEAK)));
    return blend(less(splat(0), sizes.largest), noise, splat(0));
}

/* The variance that a block may add. It leaves some for later blocks that raise no floor. */
INLINE f32v room_for_noise(const prefill_state *state, const noise_account *account)
{
    f32v floor = account->floors[0];
    for (int64_t group = 0; group < state->groups; group += BAND_GROUPS)
        UNROLLED_FOR (i, BAND_GROUPS)
            floor = min(floor, account->floors[group + i]);
    f32v allowed = floor * (SUM_ERROR_LIMIT * state->unit);
    return max(allowed * allowed - account->noise, splat(0)) * 0.75F;
}

/* Returns the least that it added. */
APART f32v raise_floors(const prefill_state *state, noise_account *account, ht_range keys,
                        int vector, lanemask lanes)
{
    tile_shape shape = {DOT_F32, BAND_GROUPS, 1};
    tile_operand weights = {&state->scores[keys.first][vector], TILE_COLUMNS, 0};
    f32v least = splat(INFINITY);
    for (int64_t group = 0; group < state->groups; group += BAND_GROUPS) {
        tile_operand floors = {state->block.floors + group * BLOCK_KEYS + keys.first, 1,
                               BLOCK_KEYS};
        tile product;
        clear_tile(&product, shape);
        multiply_tile(&product, shape, floors, weights, ht_length(keys));
        UNROLLED_FOR (i, BAND_GROUPS) {
            account->floors[group + i] += blend(lanes, tile_sum(&product, DOT_F32, i, 0), splat(0));
            least = min(least, tile_sum(&product, DOT_F32, i, 0));
        }
    }
    return least;
}

/* Sparse or outlying values leave floors so low that most keys would be heavy, block after block.
 * Then it is faster to take them all, in every query that meets such values, and to stop asking. */
INLINE void note_uneven_values(const prefill_state *state, noise_account *account,
                               weight_sizes sizes, f32v floor, lanemask lanes)
{
    f32v many_keys = blend(less(sizes.largest * 6, sizes.mass), sizes.mass, splat(0));
    lanemask is_low = less(floor * state->unit, many_keys * HT_UNEVEN_FLOOR);
    account->uneven_mass += blend(lanes, blend(is_low, sizes.mass, splat(0)), splat(0));
}

INLINE lanemask takes_all(const noise_account *account)
{
    return less(account->mass, account->uneven_mass * 32);
}

/* The weight above which keys must be taken in f32 whatever the noise. A query whose weight is
 * nearly all on one key copies a value, and only f32 does that exactly. */
INLINE f32v required_cap(const prefill_state *state, const noise_account *account, ht_range keys,
                         int vector, f32v largest)
{
    const key_block *block = &state->block;
    f32v cap = blend(less(account->mass * 0.95F, largest), largest * 0.5F, splat(INFINITY));
    cap = blend(takes_all(account), splat(0), cap);
    for (int i = 0; i < block->huge_count; i++) {
        int key = block->huge_keys[i];
        if (key >= keys.first && key < keys.end)
            cap = blend(less(splat(0), state->scores[key][vector]), splat(0), cap);
    }
    return cap;
}

/* The cap that fits if the weights under it add up to `mass` times it. Where that would take most
 * of the keys, it takes all, which may spare the int16 product. */
INLINE f32v fitting_cap(weight_sizes sizes, f32v room, float mass)
{
    f32v cap = square_root(room / block_noise((weight_sizes){splat(1), splat(mass), sizes.count}));
    return blend(less(cap * 48, sizes.mass - sizes.largest), splat(0), cap * 0.99F);
}

/* Takes keys out until the rest fit. */
APART void lighten(const prefill_state *state, query_tile *queries, ht_range keys, int vector,
                   weight_sizes *sizes, f32v cap, f32v room)
{
    lanemask too_noisy = less(room, block_noise(*sizes));
    for (int round = 0; round == 0 || any(too_noisy); round++) {
        f32v fit = round < 2 ? fitting_cap(*sizes, room, round ? 32 : 10) : splat(0);
        cap = blend(too_noisy, min(cap, fit), cap);
        lanemask lowered = less(cap, sizes->largest);
        if (any(lowered)) {
            f32v taken =
                take_heavy_keys(state, queries, keys, vector, blend(lowered, cap, splat(INFINITY)));
            /* With a margin for the rounding of both sums. */
            f32v left = min(fmadd(sizes->mass, splat(1 + 0x1p-16F), -taken), cap * sizes->count);
            sizes->largest = blend(lowered, cap, sizes->largest);
            sizes->mass = blend(lowered, left, sizes->mass);
        }
        too_noisy = less(room, block_noise(*sizes));
    }
}

INLINE void shrink_account(const prefill_state *state, noise_account *account, f32v shrink)
{
    account->noise = account->noise * shrink * shrink;
    account->mass *= shrink;
    account->uneven_mass *= shrink;
    for (int64_t group = 0; group < state->groups; group += BAND_GROUPS)
        UNROLLED_FOR (i, BAND_GROUPS)
            account->floors[group + i] *= shrink;
}

/* For one of a tile's vectors, once its sums are to shrink by `shrink`. It leaves `sizes` as those
 * of the weights that remain for the int16 product. */
APART void guard_weights(const prefill_state *state, query_tile *queries, ht_range keys, int vector,
                         weight_sizes *sizes, f32v shrink)
{
    noise_account *account = &queries->accounts[vector];
    lane_view view = view_of_lanes(state, queries, vector);
    sizes->largest = blend(lanes_in_use(queries, vector), sizes->largest, splat(0));
    sizes->count = to_float(max_int(view.last - view.first + 1, splat_int(1)));
    queries->heavy[vector].shrink *= shrink;
    shrink_account(state, account, shrink);
    account->mass += sizes->mass;

    /* The floors of earlier blocks are often enough. Queries that are running short all top up in
     * the blocks that add most, or each would do so in another, at a whole vector's cost. */
    f32v noise = block_noise(*sizes), room = room_for_noise(state, account);
    f32v wanted =
        noise * blend(less(account->mass * 0.25F, sizes->mass), splat(HT_ROOM_IN_BLOCKS), splat(1));
    lanemask is_short = less(room, blend(takes_all(account), splat(0), wanted));
    if (any(is_short)) {
        f32v floor = raise_floors(state, account, keys, vector, is_short);
        room = room_for_noise(state, account);
        note_uneven_values(state, account, *sizes, floor,
                           less(blend(is_short, room, noise), noise));
    }
    f32v cap = required_cap(state, account, keys, vector, sizes->largest);
    if (any(less(room, noise)) || any(less(cap, sizes->largest))) {
        lighten(state, queries, keys, vector, sizes, cap, room);
        noise = block_noise(*sizes);
    }
    account->noise += noise;
}
