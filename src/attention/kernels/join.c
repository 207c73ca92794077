/* Joins the partial results of split-K. Each shrinks to the highest top, as a block's sums do. */
#include "attention/kernels/queries.h"

static void join_row(const ht_attention_task *task, query_run run, int64_t count, int64_t pitch)
{
    const ht_attention_partial *parts = &task->partial;
    int64_t width = task->settings->value_depth;
    int64_t first = run.head * task->settings->queries + run.query, end = first + count * pitch;
    float sums[HT_MAX_HEAD_SIZE], top = -INFINITY, total = 0;
    for (int64_t row = first; row < end; row += pitch)
        top = parts->tops[row] > top ? parts->tops[row] : top;
    memset(sums, 0, (size_t)ht_round_up(width, LANES) * sizeof *sums);
    for (int64_t row = first; row < end; row += pitch) {
        if (parts->totals[row] == 0)
            continue;
        f32v shrink = softmax_shrink(splat(parts->tops[row]), splat(top));
        total += parts->totals[row] * shrink[0];
        for (int64_t channel = 0; channel < width; channel += LANES) {
            f32v sum =
                load_first(parts->sums + row * width + channel, ht_min(width - channel, LANES));
            store(sums + channel, fmadd(sum, shrink, load(sums + channel)));
        }
    }
    divide_row(sums, width, total);
    write_results(task, run, sums, 0, &top, &total);
}

static void join(const ht_attention_task *task, int64_t count, int64_t pitch)
{
    for (int64_t head = 0; head < task->heads; head++)
        for (int64_t query = task->query; query < task->query + task->queries; query++)
            join_row(task, (query_run){head, query, 1}, count, pitch);
}

const ht_attention_join_kernels HT_HERE(ht_attention_join_kernels) = {.join = join};
