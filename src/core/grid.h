/* Shares a product's batches x rows x columns out among workers.
 *
 *                 columns
 *          +----+----+----+----+     Each worker gets one cell (+). Cells are cut further into
 *          |  : |  : |  : |  : |     tasks (:), which fit the caches, and which a worker that is
 *     rows +----+----+----+----+     done can take from one that is late.
 *          |  : |  : |  : |  : |
 *          +----+----+----+----+
 *
 * Cells side by side prepare the same rows, and cells above each other the same columns. The grid
 * is the one whose largest cell costs least, with that preparation counted.
 *
 * In a ragged grid each batch has a number of rows of its own, which the plan does not know. Its
 * counts of batches and rows are only typical, and its rows are numbered through all the batches.
 * It has no cells: workers even the load out by taking each other's tasks. */
#pragma once

#include "core/common.h"

enum {
    HT_BATCH_AXIS,
    HT_ROW_AXIS,
    HT_COLUMN_AXIS,
    HT_GRID_AXES
};

typedef struct ht_grid_axis {
    int64_t count;     /* at least 1 */
    int64_t cell_unit; /* cells are cut at multiples of this */
    int64_t task_unit; /* and tasks at multiples of this, itself a multiple of cell_unit */
    int64_t most;      /* elements in a task: a multiple of task_unit */
    double overhead;   /* what a cell's preparation costs, in elements of this axis */

    /* The plan. */
    int64_t cells, tasks; /* the second is of each cell */
    int64_t largest;      /* no task has more elements */
} ht_grid_axis;

typedef struct ht_batch_rows {
    int64_t batch;
    ht_range rows;
} ht_batch_rows;

typedef struct ht_grid {
    ht_grid_axis axes[HT_GRID_AXES];
    bool interleaves_batches; /* for batches that share cache lines */
    int64_t ragged_rows;      /* 0; or the most that all the batches of a ragged grid have */

    /* The plan. */
    int workers;
    int64_t tasks;
    const ht_batch_rows *blocks; /* of a ragged grid */
    ht_range columns;            /* likewise */
} ht_grid;

void ht_partition(ht_grid *grid, int most_workers);

/* Gives a partitioned ragged grid its tasks: those for `rows`, renumbered from 0, where each of
 * `batches` has the rows from its start to the next one's. Its `columns` keep their numbers. It may
 * be given others later. */
void ht_list_tasks(ht_grid *grid, ht_batch_rows *blocks, const int64_t *starts, int64_t batches,
                   ht_range rows, ht_range columns);

/* How many `blocks` that may need. */
static inline int64_t ht_most_blocks(const ht_grid *grid, int64_t batches)
{
    return ht_min(batches, grid->ragged_rows) + grid->ragged_rows / grid->axes[HT_ROW_AXIS].largest;
}

/* What the largest cell costs, as a part of what a single one would. */
double ht_cell_share(const ht_grid *planned);

/* A range for each axis. False if the task is empty. */
bool ht_find_task(ht_range task[HT_GRID_AXES], const ht_grid *grid, int64_t number);
