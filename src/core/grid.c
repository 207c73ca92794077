#include "core/grid.h"

#include <math.h>

enum {
    RAGGED_BLOCK_ROWS = 96, /* that a task has room for, where batches are typically small */
    RAGGED_TASKS_PER_WORKER = 4
};

/* Small products would notice the time that a division takes. */
static int64_t parts_of(int64_t count, int64_t most)
{
    return count <= most ? 1 : most == 1 ? count : ht_ceil_div(count, most);
}

static int64_t largest_cell(const ht_grid_axis *axis, int64_t cells)
{
    if (cells == 1)
        return axis->count;
    return ht_min(parts_of(axis->count, cells * axis->cell_unit) * axis->cell_unit, axis->count);
}

static double cost_of(const ht_grid_axis *axis, int64_t cells)
{
    return (double)largest_cell(axis, cells) + axis->overhead;
}

static void choose_cells(ht_grid_axis *axes, int workers)
{
    int64_t units[HT_GRID_AXES];
    for (int i = 0; i < HT_GRID_AXES; i++)
        units[i] = ht_min(parts_of(axes[i].count, axes[i].cell_unit), workers);
    double least = INFINITY;
    for (int64_t batches = 1; batches <= units[HT_BATCH_AXIS]; batches++) {
        double each_batch = cost_of(&axes[HT_BATCH_AXIS], batches);
        for (int64_t rows = 1; rows <= units[HT_ROW_AXIS] && batches * rows <= workers; rows++) {
            int64_t columns = ht_min(workers / (batches * rows), units[HT_COLUMN_AXIS]);
            double cost = each_batch * cost_of(&axes[HT_ROW_AXIS], rows) *
                          cost_of(&axes[HT_COLUMN_AXIS], columns);
            if (cost >= least)
                continue;
            least = cost;
            axes[HT_BATCH_AXIS].cells = batches;
            axes[HT_ROW_AXIS].cells = rows;
            axes[HT_COLUMN_AXIS].cells = columns;
        }
    }
}

static void choose_tasks(ht_grid_axis *axis)
{
    int64_t length = largest_cell(axis, axis->cells);
    axis->cells = parts_of(axis->count, length); /* more would not make the largest smaller */
    axis->tasks = 1;
    axis->largest = length;
    if (length <= axis->most)
        return;
    /* A cell may start within a task's unit. */
    int64_t lead = axis->cells > 1 ? axis->task_unit - axis->cell_unit : 0;
    axis->tasks = ht_ceil_div(length + lead, axis->most);
    axis->largest = parts_of(length + lead, axis->tasks * axis->task_unit) * axis->task_unit;
}

/* Batches of a few times the typical size stay whole, so their columns are prepared once. */
static void partition_ragged(ht_grid *grid, int workers)
{
    ht_grid_axis *rows = &grid->axes[HT_ROW_AXIS], *columns = &grid->axes[HT_COLUMN_AXIS];
    int64_t roomy = ht_round_up(ht_max(4 * rows->count, RAGGED_BLOCK_ROWS), rows->task_unit);
    grid->axes[HT_BATCH_AXIS].largest = 1;
    rows->largest = ht_min(ht_min(roomy, rows->most), grid->ragged_rows);
    columns->largest = ht_min(columns->most, columns->count);
    grid->workers = workers;
    grid->tasks = 0;
}

void ht_list_tasks(ht_grid *grid, ht_batch_rows *blocks, const int64_t *starts, int64_t batches,
                   ht_range rows, ht_range columns)
{
    ht_grid_axis *down = &grid->axes[HT_ROW_AXIS], *across = &grid->axes[HT_COLUMN_AXIS];
    int64_t count = 0;
    for (int64_t batch = 0; batch < batches; batch++) {
        int64_t end = ht_min(starts[batch + 1], rows.end) - rows.first;
        for (int64_t at = ht_max(starts[batch] - rows.first, 0); at < end;) {
            int64_t share = ht_round_up(ht_even_share(end - at, down->largest), down->task_unit);
            blocks[count] = (ht_batch_rows){batch, ht_range_from(at, share, end)};
            at = blocks[count++].rows.end;
        }
    }
    int64_t wanted = grid->workers > 1 ? RAGGED_TASKS_PER_WORKER * grid->workers : 1;
    int64_t width = ht_length(columns) + columns.first % across->task_unit;
    across->tasks = ht_clamp(ht_ceil_div(wanted, ht_max(count, 1)), parts_of(width, across->most),
                             parts_of(width, across->task_unit));
    grid->columns = columns;
    grid->blocks = blocks;
    grid->tasks = count * across->tasks;
}

void ht_partition(ht_grid *grid, int most_workers)
{
    for (int i = 0; i < HT_GRID_AXES; i++)
        grid->axes[i].cells = 1;
    if (grid->ragged_rows) {
        partition_ragged(grid, most_workers);
        return;
    }
    if (most_workers > 1)
        choose_cells(grid->axes, most_workers);
    grid->tasks = 1;
    for (int i = 0; i < HT_GRID_AXES; i++) {
        choose_tasks(&grid->axes[i]);
        grid->tasks *= grid->axes[i].cells * grid->axes[i].tasks;
    }
    grid->workers = (int)(grid->axes[0].cells * grid->axes[1].cells * grid->axes[2].cells);
}

double ht_cell_share(const ht_grid *planned)
{
    double share = 1;
    for (const ht_grid_axis *axis = planned->axes; axis < planned->axes + HT_GRID_AXES; axis++)
        share *= cost_of(axis, axis->cells) / cost_of(axis, 1);
    return share;
}

/* Takes the next of the indices that make up a task's number, and narrows a range to that one of
 * its even `parts`. */
static void narrow(ht_range *range, int64_t *number, int64_t parts, int64_t unit)
{
    if (parts == 1)
        return;
    int64_t part = *number % parts, first = range->first / unit;
    int64_t units = ht_ceil_div(range->end, unit) - first;
    int64_t each = units / parts, extra = units % parts;
    *number /= parts;
    first += part * each + ht_min(part, extra);
    *range = (ht_range){ht_max(first * unit, range->first),
                        ht_min((first + each + (part < extra)) * unit, range->end)};
}

bool ht_find_task(ht_range task[HT_GRID_AXES], const ht_grid *grid, int64_t number)
{
    const ht_grid_axis *axes = grid->axes;
    if (grid->ragged_rows) {
        const ht_grid_axis *across = &axes[HT_COLUMN_AXIS];
        const ht_batch_rows *block = &grid->blocks[number / across->tasks];
        task[HT_BATCH_AXIS] = (ht_range){block->batch, block->batch + 1};
        task[HT_ROW_AXIS] = block->rows;
        task[HT_COLUMN_AXIS] = grid->columns;
        narrow(&task[HT_COLUMN_AXIS], &number, across->tasks, across->task_unit);
        return true;
    }
    int64_t each = axes[0].tasks * axes[1].tasks * axes[2].tasks;
    int64_t cell = number < each ? 0 : number / each, within = number - cell * each;
    for (int i = HT_GRID_AXES - 1; i >= 0; i--) {
        task[i] = (ht_range){0, axes[i].count};
        narrow(&task[i], &cell, axes[i].cells, axes[i].cell_unit);
    }
    static const int orders[2][HT_GRID_AXES] = {{HT_COLUMN_AXIS, HT_ROW_AXIS, HT_BATCH_AXIS},
                                                {HT_COLUMN_AXIS, HT_BATCH_AXIS, HT_ROW_AXIS}};
    for (int turn = 0; turn < HT_GRID_AXES; turn++) {
        int i = orders[grid->interleaves_batches][turn];
        narrow(&task[i], &within, axes[i].tasks, axes[i].task_unit);
        if (task[i].first >= task[i].end)
            return false;
    }
    return true;
}
