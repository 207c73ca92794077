/* The second half of an iterator: it cuts the joined axes into tasks, and runs them. */
#include "elementwise/iterator.h"

enum {
    STAGED_ELEMENTS = 4096, /* a few buffers of this size stay in the first cache */
    MOST_ELEMENTS = 1 << 17,
    TASKS_PER_WORKER = 2,
    SHORT_NANOSECONDS = 15000, /* for each worker: too short for them to help each other */
    LAG_NANOSECONDS = 400,
    COLUMN_STEP = 64,      /* whole spans on every instruction set */
    TRANSPOSED_ROWS = 256, /* long runs on both sides matter more than the first cache */
    FEWEST_TRANSPOSED_ROWS = 32,
    FEWEST_FOLDED_ROWS = 8,
};

/* How many short rows to hand to kernels as one, so that it is made of whole spans. */
static int64_t choose_fold(const ht_iterator *iterator, double nanoseconds)
{
    int64_t rows = ht_row_axis(iterator)->length, columns = ht_column_axis(iterator)->length;
    /* Rows with a pitch must be copied together, which pays only for the shortest, and
     * for hardly any if the work is little more than a copy. */
    int64_t longest_copied = nanoseconds < 0.05 ? 11 : COLUMN_STEP - 1;
    int64_t longest = ht_row_axis(iterator)->pitched ? longest_copied : HT_FOLDED_COLUMNS / 2;
    if (iterator->kind != HT_BY_ELEMENT || rows < FEWEST_FOLDED_ROWS || columns > longest ||
        (ht_is_stochastic(iterator) && ht_row_axis(iterator)->position_step != columns))
        return 1;
    int64_t fold = COLUMN_STEP / ht_min(columns & -columns, COLUMN_STEP);
    if (fold * columns > STAGED_ELEMENTS / 4)
        fold = 1;
    return ht_min(fold * ht_max(HT_FOLDED_COLUMNS / (fold * columns), 1), rows);
}

/* For a transposed operand. Tasks that wrote to the same rows would fight over the cache lines
 * between their tiles, so workers share out bands of rows, unless those would be very thin. */
static int64_t fewest_bands(const ht_iterator *iterator, int workers)
{
    int64_t each = ht_row_axis(iterator)->length / workers / FEWEST_TRANSPOSED_ROWS;
    return workers * (workers > 1 && each >= 2 * TASKS_PER_WORKER ? TASKS_PER_WORKER : 1);
}

static int64_t choose_area(const ht_iterator *iterator, int64_t elements, int workers,
                           double nanoseconds)
{
    if (ht_row_axis(iterator)->transposed)
        return ht_clamp(elements / ht_max(fewest_bands(iterator, workers), 2), 4 * STAGED_ELEMENTS,
                        MOST_ELEMENTS);
    if (iterator->most_elements || iterator->buffered)
        return iterator->most_elements ? iterator->most_elements : STAGED_ELEMENTS;
    if (workers == 1)
        return elements;
    if ((double)elements * nanoseconds > SHORT_NANOSECONDS * workers)
        return ht_min(elements / (workers * TASKS_PER_WORKER), MOST_ELEMENTS);
    /* One task each, and less for the last: a thread starts late, and its end is heard of late. */
    return (elements + (int64_t)(LAG_NANOSECONDS / nanoseconds)) / workers;
}

/* Of even bands. */
static int64_t transposed_height(const ht_iterator *iterator, int workers)
{
    int64_t rows = ht_row_axis(iterator)->length;
    int64_t bands = ht_ceil_div(rows, ht_min(TRANSPOSED_ROWS, iterator->most_rows));
    if (iterator->kind == HT_BY_ROW || rows >= FEWEST_TRANSPOSED_ROWS * workers)
        bands = ht_round_up(bands, fewest_bands(iterator, workers));
    int64_t even = ht_ceil_div(rows, bands), round = ht_round_up(even, FEWEST_TRANSPOSED_ROWS);
    return rows - round * (bands - 1) >= even * 3 / 4 ? round : even;
}

static void cut_tiles(ht_iterator *iterator, int64_t area, int workers)
{
    int64_t rows = ht_row_axis(iterator)->length, columns = ht_column_axis(iterator)->length;
    bool by_row = iterator->kind == HT_BY_ROW, transposed = ht_row_axis(iterator)->transposed;
    bool in_bands = transposed && (!by_row || iterator->any_chunk);
    int64_t wanted_rows = in_bands ? transposed_height(iterator, workers) : 1;
    int64_t width =
        ht_round_up(ht_ceil_div(area, ht_max(wanted_rows, iterator->unit_rows)), COLUMN_STEP);
    width = by_row && !in_bands ? HT_CHUNK : ht_round_up(width, iterator->unit_columns);
    width = ht_clamp(columns, 1, iterator->fold > 1 ? columns : width);

    int64_t height = ht_max(area / width, 1);
    if (in_bands && height < 2 * wanted_rows)
        height = wanted_rows;
    else if (transposed)
        height = ht_round_up(height, FEWEST_TRANSPOSED_ROWS);
    height = ht_round_up(height, iterator->unit_rows * iterator->fold);
    iterator->tile_rows = ht_min(ht_min(height, iterator->most_rows), rows);
    iterator->tile_columns = width;
    iterator->row_tiles = ht_ceil_div(rows, iterator->tile_rows);
    iterator->column_tiles = by_row ? 1 : ht_ceil_div(columns, width);
}

/* Without a pitch, folding only stages operands that repeat one row. */
static void size_buffers(ht_iterator *iterator)
{
    int64_t rows = iterator->buffered   ? iterator->tile_rows
                   : iterator->fold > 1 ? iterator->fold
                                        : 0;
    iterator->buffer_pitch = ht_buffer_pitch(iterator, HT_F32) / (int64_t)sizeof(float);
    iterator->buffer_floats =
        iterator->tasks ? ht_round_up(iterator->buffer_pitch * rows, HT_CACHE_LINE / sizeof(float))
                        : 0;
}

/* What an element costs beyond one of long dense rows. */
static double layout_nanoseconds(const ht_iterator *iterator)
{
    const ht_iterator_axis *down = ht_row_axis(iterator);
    bool by_rows = iterator->fold == 1 || down->pitched;
    return 0.02 * down->transposed + by_rows / (double)ht_max(ht_column_axis(iterator)->length, 1);
}

/* Returns how many workers are worth having. */
static int plan_tasks(ht_iterator *iterator, double nanoseconds)
{
    int64_t matrices = 1, rows = ht_row_axis(iterator)->length,
            columns = ht_column_axis(iterator)->length;
    for (int i = 0; i < iterator->rank - 2; i++)
        matrices *= iterator->axes[i].length;
    int64_t nested = iterator->nested.length;
    int64_t elements = matrices * rows * nested * ht_max(columns, iterator->kind == HT_BY_ROW);
    iterator->fold = elements ? choose_fold(iterator, nanoseconds) : 1;
    iterator->buffered |= iterator->fold > 1 && ht_row_axis(iterator)->pitched;
    iterator->tile_rows = rows;
    iterator->tile_columns = columns;
    iterator->row_tiles = iterator->column_tiles = elements > 0;

    nanoseconds += layout_nanoseconds(iterator);
    int workers =
        ht_workers_for(iterator->call, iterator->most_workers, (double)elements * nanoseconds);
    int64_t area = choose_area(iterator, elements, workers, nanoseconds);
    if (nested > 1)
        area /= nested;
    if (elements > 0 && (rows * columns > area || rows > iterator->most_rows ||
                         (iterator->kind == HT_BY_ROW && columns > HT_CHUNK)))
        cut_tiles(iterator, area, workers);
    iterator->tasks = matrices * iterator->row_tiles * iterator->column_tiles;
    return (int)ht_clamp(iterator->tasks, 1, workers);
}

ht_status ht_reserve_iterator(ht_iterator *iterator, int buffers, double nanoseconds)
{
    nanoseconds += 0.04 * (iterator->buffered + ht_is_stochastic(iterator) +
                           ht_is_fp8(iterator->result->dtype));
    int workers = plan_tasks(iterator, nanoseconds);
    size_buffers(iterator);
    iterator->worker_bytes = (size_t)ht_round_up((int64_t)iterator->worker_bytes, HT_CACHE_LINE);
    size_t buffer_bytes = (size_t)(buffers * iterator->buffer_floats) * sizeof(float);
    HT_TRY(ht_reserve(iterator->call, workers, iterator->shared_bytes,
                      iterator->worker_bytes + buffer_bytes));
    iterator->encoding = iterator->rounding
                             ? ht_start_encoding(iterator->rounding, iterator->result)
                             : (ht_encoding){0};
    iterator->encoding.row_pitch = (uint64_t)ht_row_axis(iterator)->position_step;
    return HT_OK;
}

typedef struct {
    const ht_iterator *iterator;
    ht_tile_task *task;
    const void *job;
} iterator_job;

/* Takes the lowest digit off `number`. */
static int64_t next_digit(int64_t *number, int64_t base)
{
    int64_t digit = *number < base ? *number : *number % base;
    *number = *number < base ? 0 : *number / base;
    return digit;
}

static void place(ht_tile *tile, const ht_iterator_axis *axis, int64_t index)
{
    if (axis->source != HT_NO_AXIS)
        tile->index[axis->source] = index;
}

static void run_tile(const void *argument, int64_t task, void *scratch)
{
    const iterator_job *job = argument;
    const ht_iterator *iterator = job->iterator;
    const ht_iterator_axis *down = ht_row_axis(iterator), *across = ht_column_axis(iterator);
    int64_t column = next_digit(&task, iterator->column_tiles) * iterator->tile_columns;
    int64_t row = next_digit(&task, iterator->row_tiles) * iterator->tile_rows;
    ht_tile tile = {.iterator = iterator,
                    .columns = ht_min(across->length - column, iterator->tile_columns),
                    .scratch = scratch};
    if (iterator->buffer_floats > 0)
        tile.first_buffer = (float *)((char *)scratch + iterator->worker_bytes);
    for (int i = iterator->rank - 3; i >= 0; i--)
        place(&tile, &iterator->axes[i], next_digit(&task, iterator->axes[i].length));
    place(&tile, across, column);

    /* Rows left over from folding go second, folded into one. */
    for (int64_t end = ht_min(row + iterator->tile_rows, down->length); row < end;
         row += tile.rows) {
        tile.fold = ht_min(iterator->fold, end - row);
        tile.rows = tile.fold == 1 ? end - row : (end - row) / tile.fold * tile.fold;
        tile.next_buffer = tile.first_buffer;
        place(&tile, down, row);
        job->task(job->job, &tile);
    }
}

void ht_run_iterator(const ht_iterator *iterator, ht_tile_task *task, const void *job)
{
    ht_parallel(iterator->call, iterator->tasks, run_tile, &(iterator_job){iterator, task, job});
}
