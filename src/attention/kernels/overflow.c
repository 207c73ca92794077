/* A mean of finite values is finite, but its rounding errors can take it past the largest value of
 * the result's type, and its sum can overflow an f32 before it is divided. This mends both. */
#include "attention/kernels/scores.h"
#include "vector/mean.h"

/* For a row in whole vectors. */
static bool is_huge(const float *value, int64_t width)
{
    for (int64_t channel = 0; channel < width; channel += LANES) {
        f32v x = load(value + channel);
        if (any(less(splat(FLT_MAX / SUM_HEADROOM), blend(is_finite(x), absolute(x), splat(0)))))
            return true;
    }
    return false;
}

/* In all the splits, for any of the queries from `first` to `last`. */
static ht_range all_keys_in_view(const ht_attention_task *task, int64_t first, int64_t last)
{
    return intersect((ht_range){task->first_seen + first, task->last_seen + last + 1},
                     (ht_range){0, task->all_keys});
}

/* Most results that are not finite come from a NaN, and are not worth redoing. */
static bool has_huge_values(const ht_attention_task *task)
{
    ht_huge_values *found = task->huge_values;
    float value[HT_MAX_HEAD_SIZE];
    ht_range keys = all_keys_in_view(task, task->query, task->query + task->queries - 1);
    for (int64_t key = keys.first; key < keys.end && !found->is_known && !found->any; key++) {
        ht_matrix row = ht_run_at(&task->v, key, key + 1);
        if (!ht_has_f32_range(row.dtype) && !row.scales.data)
            break;
        read_padded(value, 0, &row);
        found->any = is_huge(value, row.columns);
    }
    found->is_known = true;
    return found->any;
}

static f32v score_key(const ht_attention_task *task, query_run run, const float *query, int64_t key)
{
    float bias = 0, softcap = task->settings->softcap;
    if (task->mask.first.data)
        read_run(&bias, 0, task, &task->mask, run, key, 1);
    f32v score = splat(dot_with_key(task, query, key) * task->settings->scale);
    return add_bias(softcap != INFINITY ? cap_score(score, softcap) : score, splat(bias));
}

/* Attends again, a key at a time, on smaller values. If it sees a huge one, it takes the finite
 * results where there were none. */
static void redo_row(const ht_attention_task *task, query_run run, float *result)
{
    float query[HT_MAX_HEAD_SIZE], value[HT_MAX_HEAD_SIZE], sums[HT_MAX_HEAD_SIZE] = {0};
    ht_matrix q = run_rows(task, &task->q, run, 0);
    read_padded(query, 0, &q);
    f32v top, total;
    start_softmax((float *)&top, (float *)&total, LANES, task, run);
    top = splat(top[0]);

    ht_range keys = all_keys_in_view(task, run.query, run.query);
    bool sees_huge = false;
    for (int64_t key = keys.first; key < keys.end; key++) {
        f32v score = score_key(task, run, query, key), new_top = max(top, score);
        if (score[0] == -INFINITY)
            continue;
        f32v shrink = softmax_shrink(top, new_top), weight = softmax_weight(score, new_top);
        top = new_top;
        total = fmadd(total, shrink, weight);
        read_cache(value, 0, &task->v, key, 1);
        sees_huge |= is_huge(value, task->settings->value_depth);
        for (int64_t channel = 0; channel < task->settings->value_depth; channel += LANES)
            store(sums + channel, fmadd(load(value + channel) * (1 / SUM_HEADROOM), weight,
                                        load(sums + channel) * shrink));
    }
    for (int64_t channel = 0; sees_huge && channel < task->settings->value_depth;
         channel += LANES) {
        f32v mean =
            pull_back(load(sums + channel) / total, FLT_MAX / SUM_HEADROOM, 1) * SUM_HEADROOM;
        f32v first = load(result + channel);
        store(result + channel,
              blend(is_finite(first), first, blend(is_finite(mean), mean, first)));
    }
}

static void mend(const ht_attention_task *task, int64_t head, int64_t query, int64_t rows,
                 float *results, int64_t pitch, const float *totals)
{
    float error = task->settings->unit > 0 ? 8 * task->settings->unit : F32_MEAN_ERROR;
    float largest = ht_formats[task->out.first.dtype].largest;
    int64_t width = task->settings->value_depth;
    for (int64_t row = 0; row < rows; row++, results += pitch) {
        if (!isnan(totals[row]) && !all_finite(results, 0, 1, width) && has_huge_values(task))
            redo_row(task, part_of_run(task, (query_run){head, query, rows}, row, 1), results);
        for (int64_t channel = 0; channel < width; channel += LANES)
            store(results + channel, pull_back(load(results + channel), largest, error));
    }
}

const ht_attention_overflow_kernels HT_HERE(ht_attention_overflow_kernels) = {.mend = mend};
