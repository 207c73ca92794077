/* A run of a task's queries that are computed together: reading them, and writing their results. */
#ifndef HT_KERNELS_ATTENTION_QUERIES_H
#define HT_KERNELS_ATTENTION_QUERIES_H

#include "kernels/attention.h"
#include "kernels/vector/exp.h"

#define MATRIX HT_HERE(ht_matrix_kernels)

/* The same queries of each of some heads. Row r is query r % queries of head r / queries. */
typedef struct {
    int64_t head, heads, query, queries;
} query_run;

static inline int64_t row_count(query_run run)
{
    return run.heads * run.queries;
}

/* Reads `columns` from `column` on of the run's rows in `tensor`. */
static inline void read_run(float *to, int64_t pitch, const ht_heads *tensor, query_run run,
                            int64_t column, int64_t columns)
{
    for (int64_t i = 0; i < run.heads; i++) {
        ht_matrix rows = ht_head_rows(tensor, run.head + i, run.query, run.queries);
        rows = ht_submatrix(&rows, 0, run.queries, column, columns);
        MATRIX.read(to + i * run.queries * pitch, pitch, &rows);
    }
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
        read_run(tops, 1, &task->sinks, run, 0, 1);
}

/* `values` are rows that have been divided by their totals. */
static inline void write_results(const ht_attention_task *task, query_run run, const float *values,
                                 int64_t pitch, const float *tops, const float *totals)
{
    for (int64_t i = 0; i < run.heads; i++) {
        int64_t head = run.head + i, row = i * run.queries;
        ht_matrix out = ht_head_rows(&task->out, head, run.query, run.queries);
        ht_encoding encoding =
            ht_encoding_at(task->encoding, head * task->settings->queries + run.query, 0);
        MATRIX.write(&out, values + row * pitch, pitch, &encoding);
        if (!task->lse.first.data)
            continue;
        ht_matrix lses = ht_head_rows(&task->lse, head, run.query, run.queries);
        for (int64_t query = 0; query < run.queries; query++) {
            float lse = tops[row + query] + logf(totals[row + query]);
            memcpy(lses.data + query * lses.row_stride, &lse, sizeof lse);
        }
    }
}

/* `sums` are rows that have not been divided. */
static inline void write_part(const ht_attention_task *task, query_run run, const float *sums,
                              int64_t pitch, const float *tops, const float *totals)
{
    int64_t width = task->settings->value_depth;
    for (int64_t row = 0; row < row_count(run); row++) {
        int64_t at = (run.head + row / run.queries) * task->settings->queries + run.query +
                     row % run.queries;
        task->part.tops[at] = tops[row];
        task->part.totals[at] = totals[row];
        if (totals[row] != 0)
            memcpy(task->part.sums + at * width, sums + row * pitch, (size_t)width * sizeof *sums);
    }
}

#endif
