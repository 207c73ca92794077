/* What attention's kernels are given, and their tables. attention/attention.h is the overview. */
#pragma once

#include "attention/kernels/cache_layout.h"
#include "attention/tuning.h"

#include <halftile/attention.h>

/* What all of a sequence's tasks share. */
typedef struct ht_attention_settings {
    int64_t queries, depth, value_depth; /* L, D and Dv */
    int64_t head_rows;                   /* in `out`: L, or that of all the packed sequences */
    float scale, softcap;
    float unit; /* on the int16 route, the u of the accuracy promise; otherwise 0 */
    bool causal;
    bool pairs_keys, pairs_values;                    /* whether they may be multiplied as bf16 */
    int64_t task_key_heads, task_heads, task_queries; /* the most that a kernel is given at once */
} ht_attention_settings;

/* The softmax over one split of the keys, before the final division: a row for each query. */
typedef struct ht_attention_partial {
    float *sums; /* [rows][Dv]; not set for a row whose total is 0 */
    float *tops, *totals;
} ht_attention_partial;

/* Whether a task's queries have a huge value in view. overflow.c looks at most once. */
typedef struct ht_huge_values {
    bool is_known, any;
} ht_huge_values;

/* Some queries of some of the heads that share a key head, on some of its keys. */
typedef struct ht_attention_task {
    const ht_attention_settings *settings;
    ht_stack q, mask, sinks, out, lse; /* from the first of the task's heads, and from query 0 */
    ht_cache k, v;
    int64_t heads, query, queries;
    ht_range keys;                 /* its split */
    int64_t all_keys;              /* in the sequence */
    int64_t first_seen, last_seen; /* by position, query i sees these keys plus i, inclusive */
    ht_encoding encoding;          /* of `out` */
    ht_attention_partial partial;  /* written in place of `out` and `lse`, if its sums are set */
    ht_huge_values *huge_values;
} ht_attention_task;

typedef struct ht_attention_route {
    size_t (*scratch_bytes)(const ht_attention_settings *settings);
    /* The tasks differ only in their key head. */
    ht_attention_report (*attend)(const ht_attention_task *tasks, int64_t count, void *scratch);
} ht_attention_route;

typedef struct ht_prefill_kernels {
    ht_attention_route route;
    bool has_int16, has_bf16;
} ht_prefill_kernels;
HT_DECLARE_DOT_KERNELS(ht_prefill_kernels);

typedef struct ht_decode_kernels {
    ht_attention_route route;
    /* Whether it beats prefill, for so many queries on a key head. */
    bool (*pays)(const ht_attention_settings *settings, int64_t queries);
} ht_decode_kernels;
HT_DECLARE_KERNELS(ht_decode_kernels);

typedef struct ht_attention_join_kernels {
    /* Joins `count` partials, at most HT_JOINED_SPLITS: the task's own, and then one every `pitch`
     * rows. That gives the results if it `is_last`, and otherwise replaces the task's own. */
    void (*join)(const ht_attention_task *task, int64_t count, int64_t pitch, bool is_last);
} ht_attention_join_kernels;
HT_DECLARE_KERNELS(ht_attention_join_kernels);

typedef struct ht_attention_overflow_kernels {
    /* For `rows` finished results, from a query of one of the task's heads on, of which some are
     * past the largest value of their type. Those that are means of finite values become finite. */
    void (*mend)(const ht_attention_task *task, int64_t head, int64_t query, int64_t rows,
                 float *results, int64_t pitch, const float *totals);
} ht_attention_overflow_kernels;
HT_DECLARE_KERNELS(ht_attention_overflow_kernels);
