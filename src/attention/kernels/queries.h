/* A run of a task's queries that are computed together: reading them, and writing their results. */
#pragma once

#include "attention/kernels/cache.h"
#include "vector/exp.h"

/* Values that are finite at this many times their size overflow no sum that a call has time for. */
#define SUM_HEADROOM 0x1p48F

/* Consecutive queries from one of a task's heads on. After a head's last comes the next's first. */
typedef struct {
    int64_t head, query, rows;
} query_run;

static inline query_run part_of_run(const ht_attention_task *task, query_run run, int64_t row,
                                    int64_t rows)
{
    int64_t query = run.query + row, length = task->settings->queries;
    if (query < length)
        return (query_run){run.head, query, rows};
    return (query_run){run.head + query / length, query % length, rows};
}

static inline bool has_one_head(const ht_attention_task *task, query_run run)
{
    return run.query + run.rows <= task->settings->queries;
}

/* As many of the run's rows in `tensor`, from `row` on, as are evenly spaced. */
static inline ht_matrix run_rows(const ht_attention_task *task, const ht_stack *tensor,
                                 query_run run, int64_t row)
{
    int64_t length = task->settings->queries;
    run = part_of_run(task, run, row, run.rows - row);
    ht_matrix rows = ht_stack_rows(tensor, run.head, run.query, run.rows);
    if (length == 1)
        rows.row_stride = tensor->stride;
    if (rows.scales.data || tensor->stride != length * rows.row_stride)
        rows.rows = ht_min(run.rows, length - run.query);
    return rows;
}

/* Reads `columns` from `column` on of the run's rows in `tensor`. */
static inline void read_run(float *to, int64_t pitch, const ht_attention_task *task,
                            const ht_stack *tensor, query_run run, int64_t column, int64_t columns)
{
    for (int64_t row = 0; row < run.rows;) {
        ht_matrix rows = run_rows(task, tensor, run, row);
        rows = ht_submatrix(&rows, 0, rows.rows, column, columns);
        MATRIX.read(to + row * pitch, pitch, &rows);
        row += rows.rows;
    }
}

/* The largest magnitude in each lane, in rows that are padded to whole vectors. As integers, such
 * floats keep their order, and NaN is above them all. */
INLINE i32v peak_bits(const float *values, int64_t pitch, int64_t rows, int64_t width)
{
    i32v top[2] = {0};
    for (int64_t i = 0; i < width; i += LANES)
        for (int64_t row = 0; row < rows; row += 2)
            UNROLLED_FOR (j, 2) {
                f32v value = load(values + ht_min(row + j, rows - 1) * pitch + i);
                top[j] = max_int(top[j], (i32v)absolute(value));
            }
    return max_int(top[0], top[1]);
}

/* Whether no magnitude is NaN or above `limit`. */
static inline bool all_within(float limit, const float *values, int64_t pitch, int64_t rows,
                              int64_t width)
{
    return !any(less_int((i32v)splat(limit), peak_bits(values, pitch, rows, width)));
}

static inline bool all_finite(const float *values, int64_t pitch, int64_t rows, int64_t width)
{
    return all_within(FLT_MAX, values, pitch, rows, width);
}

/* The softmax state before any key, for `padded` rows. A sink is a key with no value. */
static inline void start_softmax(float *tops, float *totals, int64_t padded,
                                 const ht_attention_task *task, query_run run)
{
    for (int64_t row = 0; row < padded; row += LANES) {
        store(tops + row, splat(-INFINITY));
        store(totals + row, splat(task->sinks.first.data ? 1 : 0));
    }
    if (task->sinks.first.data)
        read_run(tops, 1, task, &task->sinks, run, 0, 1);
}

/* `values` are rows that have been divided by their totals. */
static inline void write_results(const ht_attention_task *task, query_run run, float *values,
                                 int64_t pitch, const float *tops, const float *totals)
{
    float largest = ht_formats[task->out.first.dtype].largest;
    if (!all_within(largest, values, pitch, run.rows, task->settings->value_depth))
        HT_HERE(ht_attention_overflow_kernels)
            .mend(task, run.head, run.query, run.rows, values, pitch, totals);
    const ht_attention_settings *settings = task->settings;
    for (int64_t row = 0; row < run.rows;) {
        ht_matrix out = run_rows(task, &task->out, run, row);
        query_run rest = part_of_run(task, run, row, out.rows);
        /* Other sequences' rows lie between this one's heads in the random stream. */
        if (task->encoding.stochastic && settings->head_rows != settings->queries)
            out.rows = ht_min(out.rows, settings->queries - rest.query);
        ht_encoding encoding =
            ht_encoding_at(task->encoding, rest.head * settings->head_rows + rest.query, 0);
        MATRIX.write(&out, values + row * pitch, pitch, &encoding);
        row += out.rows;
    }
    for (int64_t row = 0; row < run.rows && task->lse.first.data;) {
        ht_matrix lses = run_rows(task, &task->lse, run, row);
        for (int64_t i = 0; i < lses.rows; i++, row++) {
            float lse = tops[row] + logf(totals[row]);
            memcpy(lses.data + i * lses.row_stride, &lse, sizeof lse);
        }
    }
}

/* `sums` are rows that have not been divided. */
static inline void write_partial(const ht_attention_task *task, query_run run, const float *sums,
                                 int64_t pitch, const float *tops, const float *totals)
{
    int64_t width = task->settings->value_depth;
    for (int64_t row = 0; row < run.rows; row++) {
        int64_t at = run.head * task->settings->queries + run.query + row;
        task->partial.tops[at] = tops[row];
        task->partial.totals[at] = totals[row];
        if (totals[row] != 0)
            memcpy(task->partial.sums + at * width, sums + row * pitch,
                   (size_t)width * sizeof *sums);
    }
}

/* For `sums` that have not been divided, as results if they cover all the keys. */
static inline void finish_rows(const ht_attention_task *task, query_run run, float *sums,
                               int64_t pitch, const float *tops, const float *totals, bool is_whole)
{
    int64_t width = task->settings->value_depth;
    for (int64_t row = 0; is_whole && row < run.rows; row++) {
        f32v reciprocal = softmax_reciprocal(splat(totals[row]));
        for (float *sum = sums + row * pitch; sum < sums + row * pitch + width; sum += LANES)
            store(sum, load(sum) * reciprocal);
    }
    if (is_whole)
        write_results(task, run, sums, pitch, tops, totals);
    else
        write_partial(task, run, sums, pitch, tops, totals);
}
