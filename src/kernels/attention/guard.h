/* The last step of the int16 route's guard. It compares the noise in finished results with their
 * size, in every row and every channel, and rejects the tiles that must be redone in f32. A result
 * is never larger than the same attention over |v|, to which the promise refers. */
#ifndef HT_KERNELS_ATTENTION_GUARD_H
#define HT_KERNELS_ATTENTION_GUARD_H

#include "kernels/attention/int16_route.h"

/* Tiles of one head whose channels are judged together. Their sums have been divided by their
 * totals, and are still those of balanced values. */
typedef struct {
    query_tile *tiles;
    int64_t count;
    float allowance; /* the most variance per unit of a result's square */
} jury;

/* Channels that were all zero are exact, and take no part. */
static inline const float *pool_live_channels(const tile_state *state, jury tiles)
{
    float *live = tiles.tiles[0].live;
    for (int64_t t = 1; t < tiles.count; t++)
        for (int64_t channel = 0; channel < state->channels; channel += LANES)
            store(live + channel, max(load(live + channel), load(tiles.tiles[t].live + channel)));
    return live;
}

/* Each channel's share in a row's mean square, once the balance is undone. */
static inline void share_channels(float *shares, const tile_state *state, const float *live)
{
    f32v sum = splat(0);
    for (int64_t channel = 0; channel < state->channels; channel += LANES) {
        f32v size = load(live + channel) / load(state->balance.value_gain + channel);
        store(shares + channel, size * size);
        sum += size * size;
    }
    f32v reciprocal = softmax_reciprocal(splat(sum_lanes(sum)));
    for (int64_t channel = 0; channel < state->channels; channel += LANES)
        store(shares + channel, load(shares + channel) * reciprocal);
}

static inline bool rows_are_quiet(const tile_state *state, const query_tile *queries,
                                  const float *shares, float allowance)
{
    for (int i = 0; i < queries->vectors; i++) {
        f32v squares[2] = {0};
        for (int64_t channel = 0; channel < state->channels; channel += 2)
            UNROLLED_FOR (j, 2) {
                f32v result = queries->sums[channel + j][i];
                squares[j] = fmadd(result * shares[channel + j], result, squares[j]);
            }
        f32v excess = queries->noise[i] - (squares[0] + squares[1]) * allowance;
        if (any(less(splat(0), nan_to_infinity(excess))))
            return false;
    }
    return true;
}

/* A query whose weight is all on one key copies a value, which f32 does exactly. Where nearly all
 * do, the result's own rounding is too small to cover any noise. */
static inline bool mostly_copies(const tile_state *state, const query_tile *queries)
{
    float unit = state->task->settings->unit, fineness = 0x1p-11F / unit;
    f32v blends = splat(0);
    for (int i = 0; i < queries->vectors; i++) {
        f32v total = blend(lanes_in_use(queries, i), queries->total[i], splat(1));
        blends += blend(less(absolute(total - 1), splat(unit)), splat(0), splat(1));
    }
    return 3 * sum_lanes(blends) < fineness * fineness * (float)row_count(queries->run);
}

/* The least sum of squares of a live channel, over the tiles still standing. */
static inline float faintest_channel(const tile_state *state, jury tiles, const float *live)
{
    f32v faintest = splat(INFINITY);
    for (int64_t channel = 0; channel < state->channels; channel += LANES) {
        f32v squares[LANES] = {0}, sum = splat(0);
        for (const query_tile *queries = tiles.tiles; queries < tiles.tiles + tiles.count;
             queries++)
            for (int i = 0; i < queries->vectors && !queries->rejected; i++)
                UNROLLED_FOR (j, LANES)
                    squares[j] = fmadd(queries->sums[channel + j][i], queries->sums[channel + j][i],
                                       squares[j]);
        transpose(squares);
        UNROLLED_FOR (j, LANES)
            sum += squares[j];
        faintest = min(faintest, blend(equal(load(live + channel), splat(0)), faintest, sum));
    }
    return -max_lanes(-faintest);
}

static inline float tile_noise(const query_tile *queries)
{
    f32v sum = splat(0);
    for (int i = 0; i < queries->vectors && !queries->rejected; i++)
        sum += queries->noise[i];
    return sum_lanes(sum);
}

static inline void reject_noisiest(jury tiles, float most_noise)
{
    for (;;) {
        query_tile *noisiest = NULL;
        float total = 0, highest = 0;
        for (int64_t t = 0; t < tiles.count; t++) {
            float noise = tile_noise(&tiles.tiles[t]);
            total += noise;
            noisiest = noise > highest ? &tiles.tiles[t] : noisiest;
            highest = fmaxf(noise, highest);
        }
        if (!noisiest || total <= most_noise)
            return;
        noisiest->rejected = true;
    }
}

static inline void judge(const tile_state *state, query_tile *first, int64_t count)
{
    float limit = SUM_ERROR_LIMIT * state->task->settings->unit;
    jury tiles = {first, count, limit * limit};
    const float *live = pool_live_channels(state, tiles);
    float *shares = state->rows;
    share_channels(shares, state, live);
    bool any_live = false;
    for (int64_t channel = 0; channel < state->channels; channel += LANES)
        any_live |= any(less(splat(0), load(live + channel)));
    for (int64_t t = 0; t < count && any_live; t++)
        first[t].rejected = first[t].rejected || mostly_copies(state, &first[t]) ||
                            !rows_are_quiet(state, &first[t], shares, tiles.allowance);
    reject_noisiest(tiles, faintest_channel(state, tiles, live) * tiles.allowance);
}

#endif
