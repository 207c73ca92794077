/* A mean of finite values is finite, but its rounding errors can take it past the largest value of
 * the result's type, and its sum can overflow an f32 before it is divided. This mends both. */
#include "kernels/attention/scores.h"

/* Values are summed this much smaller, which leaves room for more keys than a call has time for. */
#define HEADROOM 0x1p48F

/* Magnitudes that are above `largest` by less than the share `error` become it. */
INLINE f32v pull_back(f32v x, float largest, float error)
{
    f32v size = absolute(x);
    size = blend(less(size - largest, splat(largest * error)), min(size, splat(largest)), size);
    return (f32v)((u32v)size | ((u32v)x & SIGN_BIT));
}

static bool has_huge_values(const ht_matrix *v)
{
    if (!ht_has_f32_range(v->dtype) && !v->scales.data)
        return false;
    float value[HT_MAX_HEAD_SIZE];
    for (int64_t key = 0; key < v->rows; key++) {
        read_row(value, v, key);
        for (int64_t channel = 0; channel < v->columns; channel += LANES) {
            f32v x = load(value + channel);
            if (any(less(splat(FLT_MAX / HEADROOM), blend(is_finite(x), absolute(x), splat(0)))))
                return true;
        }
    }
    return false;
}

static f32v score_key(const ht_attention_task *task, query_run run, const float *query, int64_t key)
{
    float row[HT_MAX_HEAD_SIZE], bias = 0, softcap = task->settings->softcap;
    if (task->mask.first.data)
        read_run(&bias, 0, task, &task->mask, run, key, 1);
    read_row(row, &task->k, key);
    f32v sum = splat(0);
    for (int64_t d = 0; d < task->k.columns; d += LANES)
        sum = fmadd(load(query + d), load(row + d), sum);
    f32v score = splat(sum_lanes(sum) * task->settings->scale);
    return add_bias(softcap != INFINITY ? cap_score(score, softcap) : score, splat(bias));
}

/* Attends again, a key at a time, and takes the finite results where there were none. */
static void redo_row(const ht_attention_task *task, query_run run, float *result)
{
    float query[HT_MAX_HEAD_SIZE], value[HT_MAX_HEAD_SIZE], sums[HT_MAX_HEAD_SIZE] = {0};
    ht_matrix q = run_rows(task, &task->q, run, 0);
    read_values(query, 0, &q);
    f32v top, total;
    start_softmax((float *)&top, (float *)&total, LANES, task, run);
    top = splat(top[0]);

    key_range keys =
        intersect((key_range){task->first_seen + run.query, task->last_seen + run.query + 1},
                  (key_range){0, task->k.rows});
    for (int64_t key = keys.begin; key < keys.end; key++) {
        f32v score = score_key(task, run, query, key), new_top = max(top, score);
        if (score[0] == -INFINITY)
            continue;
        f32v shrink = softmax_shrink(top, new_top), weight = softmax_weight(score, new_top);
        top = new_top;
        total = fmadd(total, shrink, weight);
        read_row(value, &task->v, key);
        for (int64_t channel = 0; channel < task->v.columns; channel += LANES)
            store(sums + channel, fmadd(load(value + channel) * (1 / HEADROOM), weight,
                                        load(sums + channel) * shrink));
    }
    for (int64_t channel = 0; channel < task->v.columns; channel += LANES) {
        f32v mean = pull_back(load(sums + channel) / total, FLT_MAX / HEADROOM, 1) * HEADROOM;
        f32v first = load(result + channel);
        store(result + channel,
              blend(is_finite(first), first, blend(is_finite(mean), mean, first)));
    }
}

static void mend(const ht_attention_task *task, int64_t head, int64_t query, int64_t rows,
                 float *results, int64_t pitch, const float *totals)
{
    /* In f32, less than what rounds to the largest f16 in any case. */
    float error = task->unit > 0 ? 8 * task->unit : 0x1p-12F;
    float largest = ht_formats[task->out.first.dtype].largest;
    int64_t width = task->settings->value_depth;
    bool may_overflow = !all_finite(results, pitch, rows, width) && has_huge_values(&task->v);
    for (int64_t row = 0; row < rows; row++, results += pitch) {
        if (may_overflow && !isnan(totals[row]) && !all_finite(results, 0, 1, width))
            redo_row(task, part_of_run(task, (query_run){head, query, rows}, row, 1), results);
        for (int64_t channel = 0; channel < width; channel += LANES)
            store(results + channel, pull_back(load(results + channel), largest, error));
    }
}

const ht_attention_overflow_kernels HT_HERE(ht_attention_overflow_kernels) = {.mend = mend};
