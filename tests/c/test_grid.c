/* The partitioner, which is compiled in. */
#include "core/grid.h"
#include "support/support.h"

static ht_grid_axis random_axis(int64_t most)
{
    int64_t cell_unit = PICK(1, 2, 6), task_unit = cell_unit * PICK(1, 1, 2, 3);
    return (ht_grid_axis){random_size(most), cell_unit, task_unit, task_unit * random_size(20),
                          .overhead = PICK_REAL(0, 4, 100)};
}

static void check_range(const ht_grid_axis *axis, ht_range range)
{
    assert_int_equal(range.first % axis->cell_unit, 0);
    assert_in_range(range.end, 1, axis->count);
    assert_in_range(range.end - range.first, 1, ht_min(axis->largest, axis->most));
}

static void tasks_cover_each_element_once(void)
{
    ht_grid grid = {{random_axis(5), random_axis(100), random_axis(100)},
                    .interleaves_batches = one_in(2)};
    int workers = (int)random_size(70);
    ht_partition(&grid, workers);
    assert_in_range(grid.workers, 1, workers);
    assert_int_equal(grid.tasks % grid.workers, 0);

    int64_t rows = grid.axes[HT_ROW_AXIS].count, columns = grid.axes[HT_COLUMN_AXIS].count;
    int64_t count = grid.axes[HT_BATCH_AXIS].count * rows * columns;
    char *visits = case_memory((size_t)count);
    for (int64_t number = 0; number < grid.tasks; number++) {
        ht_range task[HT_GRID_AXES];
        if (!ht_find_task(task, &grid, number))
            continue;
        for (int axis = 0; axis < HT_GRID_AXES; axis++)
            check_range(&grid.axes[axis], task[axis]);
        for (int64_t batch = task[0].first; batch < task[0].end; batch++)
            for (int64_t row = task[1].first; row < task[1].end; row++)
                for (int64_t column = task[2].first; column < task[2].end; column++)
                    visits[(batch * rows + row) * columns + column]++;
    }
    for (int64_t i = 0; i < count; i++)
        assert_int_equal(visits[i], 1);
}

static void ragged_tasks_cover_each_element_once(void)
{
    int64_t batches = random_size(20), starts[21] = {0};
    for (int64_t batch = 0; batch < batches; batch++)
        starts[batch + 1] = starts[batch] + (one_in(3) ? 0 : random_size(PICK(3, 300)));
    int64_t first = random_size(starts[batches] + 1) - 1, rows = random_size(1000);
    ht_grid grid = {{random_axis(5), random_axis(100), random_axis(100)}, .ragged_rows = rows};
    ht_partition(&grid, (int)random_size(70));
    int64_t most_blocks = ht_most_blocks(&grid, batches);
    int64_t columns = grid.axes[HT_COLUMN_AXIS].count, end = random_size(columns);
    ht_range band = {random_size(end) - 1, end};
    ht_list_tasks(&grid, case_memory((size_t)most_blocks * sizeof(ht_batch_rows)), starts, batches,
                  (ht_range){first, first + rows}, band);
    assert_true(grid.tasks <= most_blocks * grid.axes[HT_COLUMN_AXIS].tasks);

    char *visits = case_memory((size_t)(rows * columns));
    for (int64_t number = 0; number < grid.tasks; number++) {
        ht_range task[HT_GRID_AXES];
        assert_true(ht_find_task(task, &grid, number));
        const ht_grid_axis *across = &grid.axes[HT_COLUMN_AXIS];
        assert_in_range(ht_length(task[HT_COLUMN_AXIS]), 1, across->largest);
        assert_true(task[2].first == band.first || task[2].first % across->task_unit == 0);
        assert_in_range(ht_length(task[HT_ROW_AXIS]), 1, grid.axes[HT_ROW_AXIS].largest);
        assert_true(first + task[HT_ROW_AXIS].first >= starts[task[HT_BATCH_AXIS].first]);
        assert_true(first + task[HT_ROW_AXIS].end <= starts[task[HT_BATCH_AXIS].first + 1]);
        for (int64_t row = task[1].first; row < task[1].end; row++)
            for (int64_t column = task[2].first; column < task[2].end; column++)
                visits[row * columns + column]++;
    }
    for (int64_t i = 0; i < rows * columns; i++)
        assert_int_equal(visits[i], first + i / columns < starts[batches] &&
                                        i % columns >= band.first && i % columns < band.end);
}

static void a_square_is_cut_into_squares(void)
{
    ht_grid_axis one = {1, 1, 1, 1, .overhead = 0}, side = {1024, 1, 1, 1024, .overhead = 8};
    ht_grid grid = {.axes = {one, side, side}};
    ht_partition(&grid, 64);
    assert_int_equal(grid.axes[HT_ROW_AXIS].cells, 8);
    assert_int_equal(grid.axes[HT_COLUMN_AXIS].cells, 8);
}

int main(int argc, char **argv)
{
    static const test tests[] = {
        RANDOM(tasks_cover_each_element_once, 500),
        RANDOM(ragged_tasks_cover_each_element_once, 300),
        ONCE(a_square_is_cut_into_squares),
    };
    return run_on_one_target(tests, COUNT_OF(tests), argc, argv);
}
