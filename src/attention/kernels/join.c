/* Joins the partial results of split-K. Each shrinks to the highest top, as a block's sums do. */
#include "attention/kernels/queries.h"

static void join_row(const ht_attention_task *task, query_run run, int64_t count, int64_t pitch,
                     bool is_last)
{
    const ht_attention_partial *partial = &task->partial;
    int64_t width = task->settings->value_depth;
    int64_t first = run.head * task->settings->queries + run.query, end = first + count * pitch;
    float top = -INFINITY, total = 0;
    for (int64_t row = first; row < end; row += pitch)
        top = partial->tops[row] > top ? partial->tops[row] : top;

    const float *terms[HT_JOINED_SPLITS];
    f32v shrinks[HT_JOINED_SPLITS];
    int used = 0;
    for (int64_t row = first; row < end; row += pitch)
        if (partial->totals[row] != 0) {
            terms[used] = partial->sums + row * width;
            shrinks[used] = softmax_shrink(splat(partial->tops[row]), splat(top));
            total += partial->totals[row] * shrinks[used++][0];
        }
    float sums[HT_MAX_HEAD_SIZE];
    for (int64_t channel = 0; channel < width; channel += LANES) {
        f32v sum = splat(0);
        for (int i = 0; i < used; i++)
            sum = fmadd(load_first(terms[i] + channel, ht_min(width - channel, LANES)), shrinks[i],
                        sum);
        store(sums + channel, sum);
    }
    finish_rows(task, run, sums, 0, &top, &total, is_last);
}

static void join(const ht_attention_task *task, int64_t count, int64_t pitch, bool is_last)
{
    for (int64_t head = 0; head < task->heads; head++)
        for (int64_t query = task->query; query < task->query + task->queries; query++)
            join_row(task, (query_run){head, query, 1}, count, pitch, is_last);
}

const ht_attention_join_kernels HT_HERE(ht_attention_join_kernels) = {.join = join};
