/* Integers resolve a row only down to a share of its norm. So the int16 route subtracts the keys'
 * mean, and evens out the channels, between q and k and within v. The figures come from a sample:
 * they decide how often the guard is content, never whether a result is right. */
#ifndef HT_KERNELS_ATTENTION_BALANCE_H
#define HT_KERNELS_ATTENTION_BALANCE_H

#include "kernels/attention/tiles.h"

enum {
    SAMPLE_ROWS = 24
};

/* A mask this low stands for padding, whose keys may be junk. */
#define PADDING_BIAS (-1000.0F)

/* Up to `most` rows spread evenly over a range, away from its start, where sinks are. Returns how
 * many. */
static inline int64_t read_sample(float *to, int64_t pitch, const ht_matrix *matrix,
                                  key_range range, int64_t most)
{
    int64_t rows = ht_min(range.end - range.begin, most),
            spacing = (range.end - range.begin) / rows;
    ht_matrix sample = ht_matrix_rows(matrix, range.begin + spacing / 2, rows);
    for (int64_t row = 0; row < rows; row++)
        store(to + row * pitch + (sample.columns - 1) / LANES * LANES, splat(0));
    if (!sample.scales.data) {
        sample.row_stride *= spacing;
        MATRIX.read(to, pitch, &sample);
        return rows;
    }
    for (int64_t row = 0; row < rows; row++) {
        ht_matrix one = ht_matrix_rows(&sample, row * spacing, 1);
        MATRIX.read(to + row * pitch, pitch, &one);
    }
    return rows;
}

/* From up to eight of the heads that share the balance. */
static inline int64_t sample_queries(const tile_state *state)
{
    const ht_attention_settings *settings = state->task->settings;
    int64_t heads = ht_min(settings->balanced_heads, 8), rows = 0;
    for (int64_t i = 0; i < heads; i++) {
        ht_matrix q = ht_head_rows(&state->task->sampled_q, i * settings->balanced_heads / heads, 0,
                                   settings->queries);
        rows += read_sample(state->rows + rows * state->row_pitch, state->row_pitch, &q,
                            (key_range){0, q.rows}, SAMPLE_ROWS / heads);
    }
    return rows;
}

/* The keys in view, less the padding at either end of the last query's mask, if that leaves
 * enough. */
static inline key_range keys_to_sample(const tile_state *state)
{
    const ht_attention_task *task = state->task;
    int64_t last = task->settings->queries - 1;
    key_range keys = keys_in_view(task, 0, last), seen = {keys.end, keys.begin};
    if (!task->mask.first.data || keys.begin >= keys.end)
        return keys;
    for (int64_t key = keys.begin; key < keys.end; key += BLOCK_KEYS) {
        float bias[BLOCK_KEYS];
        int64_t count = ht_min(keys.end - key, BLOCK_KEYS), begin = 0, end = count;
        read_run(bias, 0, task, &task->sampled_mask, (query_run){0, last, 1}, key, count);
        while (begin < end && bias[begin] < PADDING_BIAS)
            begin++;
        while (begin < end && bias[end - 1] < PADDING_BIAS)
            end--;
        if (begin < end)
            seen = (key_range){ht_min(seen.begin, key + begin), key + end};
    }
    return seen.end - seen.begin >= SAMPLE_ROWS ? seen : keys;
}

/* The mean of each column of a sample, or of its distance from `centre`. 0 where it is not tame. */
static inline void average(float *means, const float *sample, int64_t pitch, int64_t rows,
                           int64_t columns, const float *centre)
{
    for (int64_t column = 0; column < columns; column += LANES) {
        f32v sum = splat(0);
        for (int64_t row = 0; row < rows; row++) {
            f32v x = load(sample + row * pitch + column);
            sum += centre ? absolute(x - load(centre + column)) : x;
        }
        sum *= 1 / (float)rows;
        store(means + column, blend(less(absolute(sum), splat(0x1p60F)), sum, splat(0)));
    }
}

/* Sizes of 0, which say nothing of the rows outside the sample, become the mean size. */
static inline void fill_in_sizes(float *sizes, int64_t columns)
{
    f32v sum = splat(0);
    for (int64_t column = 0; column < columns; column += LANES)
        sum += load(sizes + column);
    float mean = sum_lanes(sum) / (float)columns;
    for (int64_t column = 0; column < columns; column += LANES) {
        f32v size = load(sizes + column);
        size = blend(equal(size, splat(0)), splat(mean > 0 ? mean : 1), size);
        store(sizes + column, max(size, splat(0x1p-60F)));
    }
}

/* Each column's mean distance from its `mean`, which is found too, or from 0 if that is NULL. The
 * sample is in `state->rows`. */
static inline void measure(float *sizes, float *mean, const tile_state *state, int64_t rows,
                           int64_t columns)
{
    static const float zeros[HT_MAX_HEAD_SIZE];
    if (mean)
        average(mean, state->rows, state->row_pitch, rows, columns, NULL);
    average(sizes, state->rows, state->row_pitch, rows, columns, mean ? mean : zeros);
    fill_in_sizes(sizes, columns);
}

/* It does not depend on which heads and queries the task has. Returns about the product of a
 * query's and a key's norms, once balanced. */
static inline float balance_heads(const tile_state *state, key_range keys)
{
    const ht_attention_task *task = state->task;
    const head_balance *balance = &state->balance;
    measure(balance->query_gain, NULL, state, sample_queries(state), state->depth);
    int64_t rows = read_sample(state->rows, state->row_pitch, &task->k, keys, SAMPLE_ROWS);
    measure(balance->key_gain, balance->key_mean, state, rows, state->depth);
    read_sample(state->rows, state->row_pitch, &task->v, keys, SAMPLE_ROWS);
    measure(balance->value_gain, NULL, state, rows, task->v.columns);
    f32v norms = splat(0);
    for (int64_t d = 0; d < state->depth; d += LANES) {
        f32v sizes = load(balance->key_gain + d) * load(balance->query_gain + d);
        norms += blend(first_lanes(state->depth - d), sizes, splat(0));
        f32v ratio = load(balance->key_gain + d) / load(balance->query_gain + d);
        f32v gain = square_root(ratio);
        store(balance->query_gain + d, gain);
        store(balance->key_gain + d, 1 / gain);
    }
    /* No gain is below 1, so no value underflows and makes its channel look dead. */
    f32v largest = splat(1);
    for (int64_t channel = 0; channel < task->v.columns; channel += LANES)
        largest = max(largest, load(balance->value_gain + channel));
    largest = splat(max_lanes(largest));
    for (int64_t channel = 0; channel < state->pitch; channel += LANES) {
        bool real = channel < task->v.columns;
        store(balance->value_gain + channel,
              real ? largest / load(balance->value_gain + channel) : splat(1));
    }
    return sum_lanes(norms) * 1.57F; /* mean squares over squared means, for Gaussian data */
}

#endif
