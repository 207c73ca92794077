/* The last step of the int16 route's guard. It compares the noise in finished results with their
 * size, in every row and every channel, and rejects the tiles that must be redone in f32. A result
 * is never larger than the same attention over |v|, to which the promise refers. */
#ifndef HT_KERNELS_ATTENTION_GUARD_H
#define HT_KERNELS_ATTENTION_GUARD_H

#include "kernels/attention/int16_route.h"

/* Tiles whose channels are judged together, head by head. Their sums are still those of balanced
 * values, and have not been divided by their totals. */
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
        if (!any(less(splat(0), nan_to_infinity(queries->noise[i]))))
            continue;
        f32v squares[4] = {0};
        for (int64_t channel = 0; channel < state->channels; channel += 4)
            UNROLLED_FOR (j, 4) {
                f32v result = queries->sums[channel + j][i];
                squares[j] = fmadd(result * shares[channel + j], result, squares[j]);
            }
        f32v excess = nan_to_infinity(
            queries->noise[i] - (squares[0] + squares[1] + squares[2] + squares[3]) * allowance);
        if (any(less(splat(0), blend(lanes_in_use(queries, i), excess, splat(0)))))
            return false;
    }
    return true;
}

/* The lanes of a tile that belong to one head. */
typedef struct {
    int64_t begin, end;
} lane_range;

static inline lane_range lanes_of_head(const tile_state *state, const query_tile *queries,
                                       int64_t head)
{
    int64_t length = state->task->settings->queries;
    int64_t first = (head - queries->run.head) * length - queries->run.query;
    int64_t rows = queries->rejected ? 0 : queries->run.rows;
    return (lane_range){ht_clamp(first, 0, rows), ht_clamp(first + length, 0, rows)};
}

/* `x` in those lanes of a tile's vector that are in the range, and 0 in the others. */
INLINE f32v within(lane_range lanes, int64_t vector, f32v x)
{
    x = blend(first_lanes(lanes.end - vector * LANES), x, splat(0));
    return blend(first_lanes(lanes.begin - vector * LANES), splat(0), x);
}

/* A query whose weight is all on one key copies a value, which f32 does exactly. Where too many
 * of a head's do, the result's own rounding is too small to cover any noise. */
static inline bool mostly_copies(const tile_state *state, jury tiles, int64_t head)
{
    float unit = state->task->settings->unit, fineness = 0x1p-11F / unit;
    f32v blends = splat(0);
    int64_t rows = 0;
    for (const query_tile *queries = tiles.tiles; queries < tiles.tiles + tiles.count; queries++) {
        lane_range lanes = lanes_of_head(state, queries, head);
        rows += lanes.end - lanes.begin;
        for (int64_t i = lanes.begin / LANES; i * LANES < lanes.end; i++) {
            lanemask copies = less(absolute(queries->total[i] - 1), splat(unit));
            blends += within(lanes, i, blend(copies, splat(0), splat(1)));
        }
    }
    return 3 * sum_lanes(blends) < fineness * fineness * (float)rows;
}

static inline void reject_head(const tile_state *state, jury tiles, int64_t head)
{
    for (int64_t t = 0; t < tiles.count; t++) {
        lane_range lanes = lanes_of_head(state, &tiles.tiles[t], head);
        tiles.tiles[t].rejected |= lanes.begin < lanes.end;
    }
}

/* The least sum of a head's squared results in a live channel, over the tiles still standing. */
static inline float faintest_channel(const tile_state *state, jury tiles, int64_t head,
                                     const float *live)
{
    f32v faintest = splat(INFINITY);
    for (int64_t channel = 0; channel < state->channels; channel += LANES) {
        f32v squares[LANES] = {0};
        for (const query_tile *queries = tiles.tiles; queries < tiles.tiles + tiles.count;
             queries++) {
            lane_range lanes = lanes_of_head(state, queries, head);
            for (int64_t i = lanes.begin / LANES; i * LANES < lanes.end; i++)
                UNROLLED_FOR (j, LANES) {
                    f32v result =
                        within(lanes, i, queries->sums[channel + j][i] * queries->reciprocal[i]);
                    squares[j] = fmadd(result, result, squares[j]);
                }
        }
        f32v sum = sum_each(squares);
        faintest = min(faintest, blend(equal(load(live + channel), splat(0)), faintest, sum));
    }
    return -max_lanes(-faintest);
}

static inline float tile_noise(const tile_state *state, const query_tile *queries, int64_t head)
{
    lane_range lanes = lanes_of_head(state, queries, head);
    f32v sum = splat(0);
    for (int64_t i = lanes.begin / LANES; i * LANES < lanes.end; i++) {
        f32v reciprocal = queries->reciprocal[i];
        sum += within(lanes, i, max(splat(0), queries->noise[i]) * reciprocal * reciprocal);
    }
    return sum_lanes(sum);
}

/* Rejects a head's noisiest tiles until its faintest channel bears the rest. */
static inline void judge_channels(const tile_state *state, jury tiles, int64_t head,
                                  const float *live)
{
    float bearable = 0;
    for (bool measured = false;; measured = true) {
        query_tile *noisiest = NULL;
        float total = 0, highest = 0;
        for (int64_t t = 0; t < tiles.count; t++) {
            float noise = tile_noise(state, &tiles.tiles[t], head);
            total += noise;
            noisiest = noise > highest ? &tiles.tiles[t] : noisiest;
            highest = noise > highest ? noise : highest;
        }
        if (noisiest && !measured)
            bearable = faintest_channel(state, tiles, head, live) * tiles.allowance;
        if (!noisiest || total <= bearable)
            return;
        noisiest->rejected = true;
    }
}

static inline void judge(const tile_state *state, query_tile *first, int64_t count)
{
    float limit = HT_SUM_ERROR_LIMIT * state->task->settings->unit;
    jury tiles = {first, count, limit * limit};
    const float *live = pool_live_channels(state, tiles);
    float *shares = state->rows;
    share_channels(shares, state, live);
    bool any_live = false;
    for (int64_t channel = 0; channel < state->channels; channel += LANES)
        any_live |= any(less(splat(0), load(live + channel)));
    if (!any_live)
        return;
    for (int64_t t = 0; t < count; t++)
        first[t].rejected =
            first[t].rejected || !rows_are_quiet(state, &first[t], shares, tiles.allowance);
    query_run last = first[count - 1].run;
    last = part_of_run(state->task, last, last.rows - 1, 1);
    for (int64_t head = first->run.head; head <= last.head; head++) {
        if (mostly_copies(state, tiles, head))
            reject_head(state, tiles, head);
        judge_channels(state, tiles, head, live);
    }
}

#endif
