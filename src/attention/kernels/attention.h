/* The inner loops of attention. docs/attention.md explains the routes. */
#ifndef HT_ATTENTION_KERNELS_ATTENTION_H
#define HT_ATTENTION_KERNELS_ATTENTION_H

#include "formats/kernels/matrix.h"

#include <halftile/attention.h>

/* Every target's tile of queries divides the first, and its blocks of keys the second. */
enum {
    HT_QUERY_ALIGNMENT = 96,
    HT_KEY_ALIGNMENT = 768
};

/* One matrix for each head. */
typedef struct ht_heads {
    ht_matrix first; /* its data is NULL where there is no such tensor */
    int64_t stride;  /* in bytes */
    ht_scale_axis scales;
} ht_heads;

static inline ht_matrix ht_head_rows(const ht_heads *heads, int64_t head, int64_t row, int64_t rows)
{
    ht_matrix matrix = ht_matrix_rows(&heads->first, row, rows);
    ht_scale_axis axis = heads->scales;
    matrix.data += head * heads->stride;
    if (matrix.scales.data)
        matrix.scales.data += ht_advance_scales(&axis, head);
    return matrix;
}

/* Whether heads are so short that a tile's queries go on from one of them into the next. */
static inline bool ht_heads_share_tiles(int64_t queries)
{
    return queries < HT_QUERY_ALIGNMENT;
}

/* What all of a call's tasks share. */
typedef struct ht_attention_settings {
    int64_t queries, depth, value_depth; /* L, D and Dv */
    float scale, softcap;
    int64_t task_heads, task_queries; /* the most in one task */
    bool causal, may_use_int16;
} ht_attention_settings;

/* Softmax states before the final division, a row for each query of each head. */
typedef struct ht_attention_part {
    float *sums; /* [rows][Dv]; not set for a row whose total is 0 */
    float *tops, *totals;
    float *skipped_tops; /* see attention/weightless.h */
} ht_attention_part;

/* Whether a task's values could overflow a sum, once a result has raised the question. */
typedef struct ht_huge_values {
    bool is_known, any;
} ht_huge_values;

/* Some queries of some of the heads that share a key head, on some of its keys. */
typedef struct ht_attention_task {
    const ht_attention_settings *settings;
    ht_heads q, mask, sinks, out, lse; /* from the first of the task's heads, and from query 0 */
    ht_matrix k, v;                    /* all the valid keys */
    float unit;    /* for the int16 route, the u of the accuracy promise; or 0, to stay in f32 */
    bool may_skip; /* blocks under a very low bias */
    int64_t heads, query, queries;
    int64_t key_begin, key_end;
    int64_t first_seen, last_seen; /* by position, query i sees these keys plus i, inclusive */
    ht_encoding encoding;          /* of `out` */
    ht_attention_part part;        /* written in place of `out` and `lse`, if its sums are set */
    ht_huge_values *huge_values;
} ht_attention_task;

typedef struct ht_attention_route {
    size_t (*scratch_bytes)(const ht_attention_settings *settings);
    ht_attention_report (*attend)(const ht_attention_task *task, void *scratch);
} ht_attention_route;

typedef struct ht_attention_tile_kernels {
    ht_attention_route route;
    bool has_int16;
} ht_attention_tile_kernels;
HT_DECLARE_DOT_KERNELS(ht_attention_tile_kernels);

typedef struct ht_attention_row_kernels {
    ht_attention_route route;
    /* For so many queries on a key head, and D + Dv. If not, the route must not be taken. Its
     * tasks have at most HT_KEY_ALIGNMENT keys. */
    bool (*beats_tiles)(int64_t queries, int64_t channels);
} ht_attention_row_kernels;
HT_DECLARE_KERNELS(ht_attention_row_kernels);

typedef struct ht_attention_join_kernels {
    /* Writes the task's results from `count` parts, the first being its own, each `pitch` rows
     * after the last. Returns false, and may have written some, if the parts must be done again
     * without skipping. */
    bool (*join)(const ht_attention_task *task, int64_t count, int64_t pitch);
} ht_attention_join_kernels;
HT_DECLARE_KERNELS(ht_attention_join_kernels);

typedef struct ht_attention_overflow_kernels {
    /* For `rows` finished results, from a query of one of the task's heads on, of which some are
     * past the largest value of their type. Those that are means of finite values become finite. */
    void (*mend)(const ht_attention_task *task, int64_t head, int64_t query, int64_t rows,
                 float *results, int64_t pitch, const float *totals);
} ht_attention_overflow_kernels;
HT_DECLARE_KERNELS(ht_attention_overflow_kernels);

#endif
