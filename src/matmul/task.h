/* What the routes of a product share: which part of it a task does, and where that is written. */
#ifndef HT_MATMUL_TASK_H
#define HT_MATMUL_TASK_H

#include "matmul/loader.h"

typedef struct ht_product_task {
    const ht_product *product;
    ht_row_range rows;
    int64_t column, columns;
} ht_product_task;

/* Sets the first three; for panels, `panel` is the task's first. `values` and `bias` are the
 * worker's room. Returns false if there is no depth, and then the task is done. */
bool ht_start_task(ht_product_task *task, ht_sums *sums, ht_panel *panel, const ht_product *product,
                   int64_t number, float *values, float *bias);

/* Its two halves, for tasks that are cut otherwise. `number` counts the blocks of all batches. */
void ht_find_block(ht_product_task *task, const ht_product *product, int64_t number);
bool ht_open_task(const ht_product_task *task, ht_sums *sums, ht_panel *panel, float *values,
                  float *bias);

/* Writes the task's rows, but for the first `skipped`. */
void ht_finish_task(const ht_product_task *task, ht_sums sums, int64_t skipped);

/* The result's row that holds the first of the task's batch. */
static inline int64_t ht_first_result(const ht_product_task *task)
{
    return task->product->layer ? 0 : task->rows.batch * task->product->rows;
}

/* Returns the panel itself if it is all one slab, and else `some`. */
static inline const ht_panel *ht_slab_of(ht_panel *some, const ht_panel *panel, int64_t start,
                                         int64_t slab)
{
    if (panel->w.columns <= slab)
        return panel;
    *some = *panel;
    some->w =
        ht_submatrix(&panel->w, 0, panel->w.rows, start, ht_min(panel->w.columns - start, slab));
    return some;
}

#endif
