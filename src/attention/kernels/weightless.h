/* Many programs hide keys with a very low bias in place of -inf. That is still only a bias: a query
 * that has no other keys attends to these, and a NaN among them reaches the result. So such a block
 * is skipped on trial, with a bound on its scores. If at the end the bound is not far enough below
 * a query's top for the weights to be zero, the work is done again and nothing is skipped.
 *
 * Only prefill tries this, and only where the keys are not split, as a split does not know the top.
 */
#ifndef HT_ATTENTION_KERNELS_WEIGHTLESS_H
#define HT_ATTENTION_KERNELS_WEIGHTLESS_H

#include "attention/kernels/scores.h"
#include "formats/kernels/decode.h"

/* So far below the top, a weight is zero in f32, even times the step of a packed value. */
#define WEIGHTLESS_DROP 200.0F

/* What a task has found out so far about the size of its scores. */
typedef struct {
    float *query_peaks; /* [D]: the largest magnitude in each channel */
    bool has_peaks;
    int64_t first_key; /* of the block that `reach` is for, once there are peaks */
    float reach;
} score_bound;

typedef struct {
    decoder type;
    const char *from;
    float *peaks;
    f32v sum;
} row_scan;

/* NaN is above any number. */
INLINE void raise_peaks(void *state, int64_t column, span extent)
{
    row_scan *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors) {
        float *peak = row->peaks + column + i * LANES;
        store(peak, (f32v)max_int((i32v)load(peak), (i32v)absolute(values[i])));
    }
}

INLINE void add_magnitudes(void *state, int64_t column, span extent)
{
    row_scan *row = state;
    f32v values[SPAN_VECTORS];
    decode_span(values, row->from, column, &row->type, extent);
    UNROLLED_FOR (i, extent.vectors)
        row->sum = fmadd(absolute(values[i]), load(row->peaks + column + i * LANES), row->sum);
}

/* Raises each lane of `most` to what any row leaves in `sum`. */
INLINE void scan_rows(span_body *body, const ht_matrix *matrix, float *peaks, i32v *most)
{
    bool in_place = ht_has_dense_rows(matrix) && !matrix->scales.data;
    float copy[HT_MAX_HEAD_SIZE];
    row_scan row = {.type = make_decoder(in_place ? matrix->dtype : HT_F32), .peaks = peaks};
    for (int64_t i = 0; i < matrix->rows; i++) {
        ht_matrix one = ht_matrix_rows(matrix, i, 1);
        if (!in_place)
            read_padded(copy, 0, &one);
        row.from = in_place ? one.data : (const char *)copy;
        row.sum = splat(0);
        for_each_span(body, &row, matrix->columns);
        *most = max_int(*most, (i32v)absolute(row.sum));
    }
}

/* Above the product of `peaks` with the magnitudes of any of the rows. */
APART float largest_product(const ht_cache *cache, ht_range keys, float *peaks)
{
    i32v most = {0};
    prefetch_cache(cache, keys.first, keys.end);
    while (keys.first < keys.end) {
        ht_matrix run = next_run(cache, keys.first, keys.end);
        scan_rows(add_magnitudes, &run, peaks, &most);
        keys.first += run.rows;
    }
    return sum_lanes((f32v)most) * 1.01F;
}

/* Above the magnitude of any of the task's scores with these keys, before the mask. It is not
 * finite unless every query and key is, and the values are too small to overflow a sum. */
APART float find_reach(score_bound *bound, const ht_attention_task *task, ht_range keys)
{
    if (!bound->has_peaks)
        memset(bound->query_peaks, 0,
               (size_t)ht_round_up(task->settings->depth, LANES) * sizeof(float));
    for (int64_t head = 0; !bound->has_peaks && head < task->heads; head++) {
        ht_matrix q = ht_head_rows(&task->q, head, task->query, task->queries);
        scan_rows(raise_peaks, &q, bound->query_peaks, &(i32v){0});
    }
    bound->has_peaks = true;
    float headroom[HT_MAX_HEAD_SIZE];
    for (int64_t channel = 0; channel < task->settings->value_depth; channel += LANES)
        store(headroom + channel, splat(SUM_HEADROOM));
    if (!isfinite(largest_product(&task->v, keys, headroom)))
        return NAN;
    return largest_product(&task->k, keys, bound->query_peaks) * fabsf(task->settings->scale);
}

/* For a block of keys to all of whose scores the mask adds `bias`. If it may be skipped, this
 * raises `skipped_top` above them. */
static inline bool skip_on_trial(score_bound *bound, const ht_attention_task *task, ht_range block,
                                 float bias, float *skipped_top)
{
    if (!(bias < HT_LOW_SCORE))
        return false;
    if (!bound->has_peaks || bound->first_key != block.first)
        bound->reach = find_reach(bound, task, block);
    bound->first_key = block.first;
    float top = bias + bound->reach;
    if (!(top < HT_LOW_SCORE))
        return false;
    *skipped_top = top > *skipped_top ? top : *skipped_top;
    return true;
}

static inline bool skipped_wrongly(float skipped_top, const float *tops, int64_t rows)
{
    for (int64_t row = 0; skipped_top > -INFINITY && row < rows; row++)
        if (!(tops[row] - skipped_top > WEIGHTLESS_DROP))
            return true;
    return false;
}

#endif
