/* Where the rows of x come from. A loader shows rows as a matrix, which the engines make into
 * words. It may also offer words that it has as runs, which the engines read in place. */
#pragma once

#include "core/prefetcher.h"
#include "matmul/engines/engine.h"
#include "matmul/row_map.h"

/* Some rows of a batch. */
typedef struct ht_row_list {
    int64_t batch, first, count;
    const int64_t *chosen; /* NULL; or the rows' numbers, rising, in place of `first` */
} ht_row_list;

static inline ht_row_list ht_some_rows(const ht_row_list *list, int64_t skipped, int64_t most)
{
    return (ht_row_list){list->batch, list->first + skipped, ht_min(list->count - skipped, most),
                         list->chosen ? list->chosen + skipped : NULL};
}

/* The consecutive rows that a list has from its place `at` on. */
static inline ht_range ht_run_of_rows(const ht_row_list *list, int64_t at)
{
    if (!list->chosen)
        return (ht_range){list->first + at, list->first + list->count};
    ht_range run = {list->chosen[at], list->chosen[at] + 1};
    while (++at < list->count && list->chosen[at] == run.end)
        run.end++;
    return run;
}

/* Rows that each lie in `count` runs of `bytes`, at the row's start plus the run's. */
typedef struct ht_runs {
    const int32_t *row_starts, *run_starts; /* in bytes */
    int64_t count, bytes;
} ht_runs;

/* Rows of x as words. If there are runs, they stand in for the stride. */
typedef struct ht_row_block {
    ht_packed_rows rows;
    ht_runs runs;
} ht_row_block;

/* What a worker will ask for. */
typedef struct ht_load_plan {
    int target;
    bool as_runs; /* or else as views */
    bool as_bf16; /* codes, with a zero after an odd row and a scale for each; or else f32 values */
    int64_t most_rows;
} ht_load_plan;

/* A loader puts this first in a struct of its own. Only `view` and `source` are needed of one whose
 * rows are a matrix already. */
typedef struct ht_loader {
    const ht_tensor *x; /* for its type, and whether it has scales */
    bool suits_bf16;    /* a bf16 holds each code, and a row has one scale at most */
    bool is_matrix;     /* so a view is free, and has x's own type */
    bool is_even;       /* one view covers a batch */

    /* The list's first rows: at least one, and as many as it can. They last until the next call. */
    void (*view)(ht_matrix *rows, const struct ht_loader *loader, void *state,
                 const ht_row_list *list);
    /* What to prefetch before these rows are loaded. A loader that is no matrix may lack it. */
    ht_memory_runs (*source)(const struct ht_loader *loader, const ht_row_list *list);

    /* These three are for a loader that is no matrix. */
    bool (*offers_runs)(const struct ht_loader *loader, bool as_bf16);
    /* Returns a worker's state, or NULL if the arena only measures. */
    void *(*lay_out)(const struct ht_loader *loader, const ht_load_plan *plan, ht_arena *arena);
    void (*find_runs)(ht_row_block *block, void *state, const ht_row_list *list);

    /* NULL for all; or lists the rows of a range that are to be computed, and returns how many. */
    int64_t (*choose_rows)(int64_t *chosen, const struct ht_loader *loader, ht_range rows);
} ht_loader;

/* The rows of a tensor along its last axis, with `rows` in each batch. */
typedef struct ht_matrix_loader {
    ht_loader loader;
    ht_tensor merged;
    int64_t rows;
    ht_row_map map;
} ht_matrix_loader;

void ht_open_matrix_loader(ht_matrix_loader *made, const ht_tensor *x, int64_t rows);
/* For ragged batches, whose rows are numbered through all of them. The map's order is set later. */
void ht_open_gathering_loader(ht_matrix_loader *made, const ht_tensor *x);
