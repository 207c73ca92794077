/* Joins the parts into which attention's keys were split. */
#include "kernels/attention/queries.h"

/* Sums over a head's rows, for each channel. Their terms can be too small for an f32. */
typedef struct {
    double noise[HT_MAX_HEAD_SIZE], squares[HT_MAX_HEAD_SIZE];
} channel_tally;

static void add_squares(double *to, const float *values, double factor, int64_t width)
{
    for (int64_t channel = 0; channel < width; channel++) {
        double value = values[channel] * factor;
        to[channel] += value * value;
    }
}

static void join_row(const ht_attention_task *task, query_run run, int64_t count, int64_t pitch,
                     channel_tally *tally)
{
    const ht_attention_part *parts = &task->part;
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

    if (!parts->deviations || total == 0)
        return;
    add_squares(tally->squares, sums, 1, width);
    for (int64_t row = first; row < end; row += pitch) {
        float share = softmax_shrink(splat(parts->tops[row]), splat(top))[0] / total;
        add_squares(tally->noise, parts->deviations + row * width, share, width);
    }
}

static bool join(const ht_attention_task *task, int64_t count, int64_t pitch)
{
    int64_t judged = task->part.deviations ? task->settings->value_depth : 0;
    channel_tally tally;
    for (int64_t channel = 0; channel < judged; channel++)
        tally.noise[channel] = tally.squares[channel] = 0;
    for (int64_t head = 0; head < task->heads; head++)
        for (int64_t query = task->query; query < task->query + task->queries; query++)
            join_row(task, (query_run){head, query, 1}, count, pitch, &tally);

    double limit = HT_SUM_ERROR_LIMIT * task->settings->unit;
    bool quiet = true;
    for (int64_t channel = 0; channel < judged; channel++)
        quiet &= tally.noise[channel] <= tally.squares[channel] * limit * limit;
    return quiet;
}

const ht_attention_join_kernels HT_HERE(ht_attention_join_kernels) = {.join = join};
